package integration

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func goldenHost(h *lab.Host) (*lab.Network, *lab.Container) {
	h.Connect()
	n := h.Network("apps", dualStack, `"ingress": "published", "allowFrom": ["192.0.2.0/24"]`)
	c := h.Container("web", 8080)
	c.Mappings = append(c.Mappings, lab.Mapping{HostPort: 9090, ContainerPort: 90, Protocol: "sctp", HostIP: lab.HostV4})
	n.Add(c)
	h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)).Add(h.Container("second", 8081))
	return n, c
}

// placedRules labels each line of a dump with its table, its chain and its position
// there. The order of the chains themselves means nothing, and varies with the
// iptables variant.
func placedRules(dump string) (placed lab.Snapshot) {
	var table, block string
	tables, positions := map[string]int{}, map[string]int{}
	for line := range strings.Lines(dump) {
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		switch line = strings.TrimSpace(line); {
		case line[0] == '*':
			// iptables-save comes first, and ip6tables-save repeats its tables' names.
			tables[line]++
			table, block = fmt.Sprint(line, " (", tables[line], ")"), ""
		case words[0] == "table":
			table, block = words[1]+" "+words[2], ""
		case words[0] == "-A", strings.HasSuffix(line, "{"):
			block = words[1]
		case line[0] == ':', line == "COMMIT", line == "}":
			block = ""
		}
		place := table
		if block != "" {
			place += " " + block
			positions[place]++
			place += fmt.Sprintf(" #%02d", positions[place])
		}
		placed = append(placed, place+": "+line)
	}
	return placed
}

func TestGoldenComparisonSeesOrderAndChain(t *testing.T) {
	for name, tc := range map[string]struct {
		a, b string
		same bool
	}{
		"iptables rules swapped":  {"*nat\n-A A -j X\n-A A -j Y", "*nat\n-A A -j Y\n-A A -j X", false},
		"iptables other table":    {"*nat\n-A A -j X\n*filter", "*nat\n*filter\n-A A -j X", false},
		"iptables other family":   {"*nat\n-A A -j X\n*nat", "*nat\n*nat\n-A A -j X", false},
		"iptables chains swapped": {"*nat\n:A -\n:B -\n-A A -j X\n-A B -j Y", "*nat\n:B -\n:A -\n-A B -j Y\n-A A -j X", true},
		"nftables rules swapped":  {"chain a {\ndrop\naccept\n}", "chain a {\naccept\ndrop\n}", false},
		"nftables other chain":    {"chain a {\ndrop\n}\nchain b {\n}", "chain a {\n}\nchain b {\ndrop\n}", false},
		"nftables chains swapped": {"chain a {\ndrop\n}\nchain b {\n}", "chain b {\n}\nchain a {\ndrop\n}", true},
	} {
		if diff := placedRules(tc.a).Diff(placedRules(tc.b)); (diff == nil) != tc.same {
			t.Errorf("%s: got %v, want same = %t", name, diff, tc.same)
		}
	}
}

func TestGoldenRules(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		n, c := goldenHost(h)
		// The maps' order, and the spelling of some matches, vary with the nft release.
		dump := func() string {
			return regexp.MustCompile(`(?s)\s+elements = \{.*?\}|flags syn / syn,rst|flags & \(syn \| rst\) == syn`).ReplaceAllString(h.Rules(), "")
		}
		path, got := "testdata/"+h.Firewall.Backend()+".golden", dump()
		if *update {
			h.Write(path, got, 0o644)
		}
		want, err := os.ReadFile(path)
		h.Must(err)
		h.Must(placedRules(string(want)).Diff(placedRules(got)))
		if h.Firewall == lab.NFTables {
			contains(h, h.Rules(), "tcp . 8080 : 172.26.80.2 . 80", "udp . 8080 : fd00:80::2 . 80", "192.0.2.10 . sctp . 9090 : 172.26.80.2 . 90")
		}

		// What we write must read back as what we want, or every call would rewrite it.
		check := func() { n.Call("CHECK", c).Set("logFile", `"`+lab.DebugLog+`"`).Set("logLevel", `"debug"`).Must() }
		equal(h, "the transactions of a CHECK", h.TransactionsOf(check), lab.Transactions{Full: 1})
		h.Sysctl("net/ipv4/ip_forward", "0")
		equal(h, "a CHECK logs what it has mended", h.TransactionsOf(check).Mended > 0, true)
	})
}

// A host that saves its ruleset must be able to load it again, our table included.
func TestSavedNFTablesRulesetLoads(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		n, c := goldenHost(h)
		h.Sh("nft list table inet nomad_cni >/run/lab/saved; nft delete table inet nomad_cni; nft -f /run/lab/saved")
		answers(h, 8080, c)
		h.Far.Misses(lab.HostV4, 8080)
		routeLoopbackVia(h.LAN, lab.HostV4)
		h.LAN.Misses(localhost, 8080)

		// Loaded at boot, its mappings lead to addresses that others will get.
		c.Die()
		reboot(h)
		h.Sh("rm -r " + leases + "apps; nft -f /run/lab/saved")
		equal(h, "address", n.Add(h.Container("successor")).IP(), c.IP())
		h.LAN.Misses(lab.HostV4, 8080)
	})
}

func TestNoFirewallProgramAtAll(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		h.Connect()
		h.Hide("xtables-nft-multi", "xtables-legacy-multi", "nft")
		n := h.Shipped("dual-stack")
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		c.Reaches(lab.FarV6, lab.Port, "far")
		contains(h, recordOf(h, c), `"backend":"nftables"`)
		n.Check(c)
		n.Del(c)
		h.Misses(localhost, 8080)
		h.Refused(h.Network("explicit", `"backend": "iptables"`).TryAdd(c), codeConfig, "backend", "not installed")
	})
}

func TestRuntimeWithoutSbinInPath(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		c := h.Container("web", 8080)
		h.Network("apps").Call("ADD", c).Setenv("PATH", "").Must()
		answers(h, 8080, c)
		contains(h, recordOf(h, c), `"backend":"iptables"`)
	})
}

func TestChangingBackendWithContainersRunning(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy}, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP")
		on := func(backend string) *lab.Network { return h.Network("apps", dualStack, `"backend": "`+backend+`"`) }
		traces := map[string][]string{"iptables": {"CNI-HOSTPORT", "CNI-DN", "NOMAD-CNI-MASQ", "NOMAD-CNI-GUARD", "NOMAD-CNI-LOOPBACK"}, "nftables": {"nomad_cni {"}}
		old, previous := on("iptables").Add(h.Container("first", 8080, 8081)), "iptables"
		for _, backend := range []string{"nftables", "iptables", "nftables"} {
			n := on(backend)
			n.Check(old)
			c := n.Add(h.Container(old.ID+"-next", 8081))
			answers(h, 8080, old)
			answers(h, 8081, c)
			old.Reaches(lab.FarV4, lab.Port, "far")
			n.Del(old)
			lacks(h, h.Rules(), traces[previous]...)
			c.Mappings = lab.Ports("", 8080, 8081)
			answers(h, 8080, n.Add(c))
			old, previous = c, backend
		}
		on("iptables").Del(old) // with no ADD on the new backend first
		lacks(h, h.Rules(), traces["nftables"]...)
	})
}

// nativeRule makes iptables-save give up on a table.
func nativeRule(h *lab.Host, table string) {
	feed(h, "nft -f -", "table ip "+table+" { chain mine { ct state vmap { established : accept, invalid : drop }; }; }")
	contains(h, h.Sh("iptables-save"), "`"+table+"' is incompatible")
}

func TestIllegibleFilterTableIsLeftAlone(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		nativeRule(h, "filter")
		before := h.Sh("nft list table ip filter")
		c := h.Network("apps").Add(h.Container("web", 8080))
		answers(h, 8080, c)
		operate(h, "repair")
		healthy(h)
		equal(h, "the table", h.Sh("nft list table ip filter"), before)

		h.Sh("nft 'add chain ip filter FORWARD { type filter hook forward priority 0; policy drop; }'")
		h.LAN.Misses(lab.HostV4, 8080)
		cure(h, examine(h).only("error", "forward-dropped", "chain FORWARD of nftables table ip filter"))
		answers(h, 8080, c)
	})
}

func TestIllegibleTableMovesTheDefaultBackend(t *testing.T) {
	for _, table := range []string{"nat", "mangle"} {
		t.Run(table, func(t *testing.T) {
			lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
				n := h.Shipped("bridge")
				old, c := n.Add(h.Container("old", 8080)), h.Container("new", 8081)
				nativeRule(h, table)
				before := h.Sh("nft -s list table ip " + table)
				h.Refused(n.TryAdd(c), codeHost, "table "+table+" has native nftables rules", `"backend": "nftables"`)
				contains(h, recordOf(h, n.Add(c)), `"backend":"nftables"`)
				answers(h, 8080, old)
				answers(h, 8081, c)
				equal(h, "the table", h.Sh("nft -s list table ip "+table), before)
			})
		})
	}
}
