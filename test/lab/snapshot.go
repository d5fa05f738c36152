package lab

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// StateDir is where the plugin keeps its records.
const StateDir = "/run/nomad-bridge-cni"

// Snapshot is everything on the host that an attachment can leave behind, one
// thing to a line.
type Snapshot []string

// volatile matches what changes with the carrier or with time.
var volatile = regexp.MustCompile(`\[\d+:\d+\]| linkdown| expires \d+sec|(?m:^(#|.*(fe80::|ff00::/8|anycast)).*\n)`)

// emptyTable matches what iptables-save prints for a table that was only looked at.
var emptyTable = regexp.MustCompile(`(?m)^(\*\w+|:\w+ ACCEPT|COMMIT)\n`)

// Rules returns both iptables families and every nftables table besides theirs.
func (h *Host) Rules() string {
	h.T.Helper()
	return regexp.MustCompile(`\s\[\d+:\d+\]|(?m:^#.*\n)`).ReplaceAllString(h.Sh(`
		for save in iptables-save ip6tables-save; do
			if $save >/run/lab/saved.$$ 2>/dev/null; then
				for table in mangle nat filter; do sed -n "/^\*$table/,/^COMMIT/p" /run/lab/saved.$$; done
			fi
		done
		rm /run/lab/saved.$$
		nft list tables 2>/dev/null | grep -Ev ' (filter|nat|mangle|raw)$' | while read -r table; do nft list $table; done`), "")
}

// Snapshot lists links, addresses, routes, rules, leases and records.
func (h *Host) Snapshot() Snapshot {
	h.T.Helper()
	state := volatile.ReplaceAllString(h.Sh(`
		ip -o link | awk '{sub(/[@:].*/, "", $2); print "link", $2, ($8 == "master" ? $9 : "")}'
		ip -o addr | awk '{print "addr", $2, $4}'
		ip route show table main; ip -6 route show table main
		find /var/lib/cni/networks /run/cni -type f ! -name lock ! -name 'last_reserved*' 2>/dev/null || :
		cd `+StateDir+` 2>/dev/null && find attachments pending hostlinks locks -type f || :`), "")
	return strings.Split(state+emptyTable.ReplaceAllString(h.Rules(), ""), "\n")
}

// Baseline attaches and detaches one container, so that the networks' shared
// bridge and rules exist, and returns the state that every DEL must return to.
func (h *Host) Baseline(networks ...*Network) Snapshot {
	h.T.Helper()
	for _, n := range networks {
		c := n.Add(h.Container("baseline", 9))
		n.Del(c)
		c.Die()
	}
	state := h.Snapshot()
	for _, line := range state {
		// The comparison would be blind to whatever every DEL leaves.
		if strings.Contains(line, "baseline") || strings.Contains(line, "CNI-DN-") || strings.Contains(line, "/cni/") ||
			strings.HasPrefix(line, "link veth") || strings.HasPrefix(line, "link nbh-") || strings.Contains(line, ". 9 :") {
			h.T.Errorf("left after DEL: %s", line)
		}
	}
	return state
}

// Diff returns an error that lists what only one of the two has.
func (s Snapshot) Diff(now Snapshot) error {
	counts := map[string]int{}
	for _, line := range s {
		counts[line]--
	}
	for _, line := range now {
		counts[line]++
	}
	var lines []string
	for line, n := range counts {
		if n != 0 {
			lines = append(lines, fmt.Sprintf("%s (%+d)", line, n))
		}
	}
	if len(lines) == 0 {
		return nil
	}
	slices.Sort(lines)
	return fmt.Errorf("the host has changed:\n%s", strings.Join(lines, "\n"))
}

// Unchanged fails the test unless the host is as it was. It allows for the kernel
// removing a dead namespace's links in its own time.
func (h *Host) Unchanged(before Snapshot) {
	h.T.Helper()
	h.Eventually(func() error { return before.Diff(h.Snapshot()) })
}
