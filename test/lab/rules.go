package lab

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"

	"github.com/google/nftables"
)

// iptablesTables are the tables that iptables lists, in the order of a packet's path.
var iptablesTables = []string{"raw", "mangle", "nat", "filter"}

var (
	savedTable          = regexp.MustCompile(`(?ms)^\*(\w+)$.*?^COMMIT\n`)
	countersAndComments = regexp.MustCompile(`\s\[\d+:\d+\]|(?m:^#.*\n)`)
	// countedFlows matches the elements in which a policy's table counts the connections that have passed.
	countedFlows = regexp.MustCompile(`(set seen_\w+ \{[^{}]*?)\t\telements = \{[^}]*\}\n`)
)

var nftFamilies = map[nftables.TableFamily]string{
	nftables.TableFamilyINet: "inet", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6",
	nftables.TableFamilyARP: "arp", nftables.TableFamilyBridge: "bridge", nftables.TableFamilyNetdev: "netdev",
}

// Rules returns both iptables families and every nftables table besides theirs.
// It leaves out what a missing or failing iptables, or a missing nft, would list.
func (h *Host) Rules() string {
	h.T.Helper()
	return countersAndComments.ReplaceAllString(h.savedRules("iptables-save")+h.savedRules("ip6tables-save")+h.nativeRules(), "")
}

func (h *Host) savedRules(program string) string {
	saved, err := h.Command(program).Output()
	if err != nil {
		return ""
	}
	tables := map[string]string{}
	for _, match := range savedTable.FindAllStringSubmatch(string(saved), -1) {
		tables[match[1]] = match[0]
	}
	var rules strings.Builder
	for _, name := range iptablesTables {
		rules.WriteString(tables[name])
	}
	return rules.String()
}

func (h *Host) nativeRules() string {
	h.T.Helper()
	if _, err := exec.LookPath("nft"); err != nil {
		return ""
	}
	tables, err := new(nftables.Conn).ListTables()
	h.Must(err)
	var rules strings.Builder
	for _, table := range tables {
		if slices.Contains(iptablesTables, table.Name) {
			continue
		}
		listed, err := h.Command("nft", "--stateless", "list", "table", nftFamilies[table.Family], table.Name).CombinedOutput()
		if err != nil {
			h.T.Fatalf("nft list table %s: %v: %s", table.Name, err, listed)
		}
		rules.Write(countedFlows.ReplaceAll(listed, []byte("$1")))
	}
	return rules.String()
}
