package integration

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"

	clusteroverlay "nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	backend "nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	desired "nomad-bridge-cni/internal/model"
	ports "nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/test/lab"
)

func prefixList(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// everyBackendRule asks for each shape of rule that the backend and the transit table have.
func everyBackendRule() desired.Rules {
	subnet := func(prefix, link string) desired.Subnet {
		return desired.Subnet{Backend: desired.NFTables, Prefix: netip.MustParsePrefix(prefix), Link: link, SNAT: ports.SNATHairpin}
	}
	bridge := subnet("10.1.0.0/20", "br1")
	bridge.Routed, bridge.Masquerade, bridge.Private = true, true, true
	bridge.AllowFrom = prefixList("192.0.2.7/32", "198.51.100.0/24")
	bridge.NoMasquerade = prefixList("10.9.0.0/16")
	ptp := subnet("fd00:2::/64", "")
	ptp.Routed, ptp.Masquerade, ptp.Ingress = true, true, desired.IngressPublished
	single := subnet("192.0.2.9/32", "")
	single.Indirect, single.KeepSourceOn, single.Mark = true, "lan0", 1<<5
	single.Bypass = prefixList("198.51.100.1/32")
	listener := desired.Listener{Protocol: ports.UDP, At: netip.MustParseAddrPort("192.0.2.1:53")}
	return desired.Rules{
		Chains:         []desired.SharedChains{{Backend: desired.NFTables, Family: desired.IPv4}},
		Subnets:        []desired.Subnet{bridge, ptp, single},
		LoopbackGuards: []desired.LoopbackGuard{{Backend: desired.NFTables, Link: "br1"}, {Backend: desired.NFTables, Link: desired.PTPLinks}},
		Exemptions:     []desired.Exemption{{Listener: listener, Backend: desired.NFTables, Container: netip.MustParseAddr("10.1.0.2")}},
		Transit:        []desired.Transit{{Family: desired.IPv4, Links: []string{"lan0"}, Bridges: []string{"lan0"}}, {Family: desired.IPv6}},
	}
}

func everyClusterRule() []topology.Mesh {
	ranges := prefixList("10.64.0.0/12", "fd00:64::/48")
	plain := topology.Mesh{Membership: topology.Membership{
		Network: "mesh", Interface: "lan0",
		Cluster: topology.Cluster{
			Ranges: []topology.Range{{Subnet: ranges[0], NodePrefix: 24}, {Subnet: ranges[1], NodePrefix: 64}},
			Tunnel: topology.TunnelAuto, VNI: 7, Port: 4789,
		},
		Self: topology.Node{Subnets: prefixList("10.64.1.0/24", "fd00:64:0:1::/64"), Addrs: prefixList("192.0.2.1/24")},
	}}
	encrypted := plain
	encrypted.Network = "secret"
	encrypted.Tunnel = topology.TunnelWireGuard
	encrypted.Self.PortRanges = topology.PortRanges{{First: 20000, Last: 32000}}
	return []topology.Mesh{plain, encrypted}
}

func everyPolicyRule(mode string) []spec.Realm {
	own := prefixList("10.64.1.0/24", "fd00:64:0:1::/64", "10.3.0.0/24")
	whole := prefixList("10.64.0.0/12", "fd00:64::/48")
	return []spec.Realm{{
		File: "/etc/" + mode + ".json",
		Text: `{"version": 1, "mode": "` + mode + `", "isolateNamespaces": true, "rules": [{"select": {"namespace": "prod", "job": "db"},
			"ingress": [{"from": [{"namespace": "prod", "job": "api"}], "ports": ["5432/tcp"]}],
			"egress": [{"to": [{"cidr": "198.51.100.0/24"}, {"host": true}], "ports": ["53", "8000-8010/tcp"]}]}]}`,
		Families: desired.Families[:], Bridges: []string{"br1"}, Subnets: own, PTP: own[2:],
		Unmasqueraded: []spec.Traffic{{From: own[0], To: prefixList("192.0.2.0/24")[0]}, {From: own[1], To: prefixList("::/0")[0]}},
		Remote:        []desired.RemoteNetwork{{Network: "mesh", Ranges: []desired.Span{{Whole: whole[0], Own: own[0]}, {Whole: whole[1], Own: own[1]}}}},
	}}
}

// forEachKindOfTable runs body on a host of its own, in which the tables have been written.
func forEachKindOfTable(t *testing.T, body func(k writtenTables)) {
	for name, want := range map[string][]nft.Table{
		"backend": backend.Tables(everyBackendRule()),
		"transit": backend.TransitTables(everyBackendRule()),
		"cluster": clusteroverlay.Tables(everyClusterRule(), nil, nil),
		"policy":  tables.Of(everyPolicyRule("enforce"), tables.Orphans{}),
		"audit":   tables.Of(everyPolicyRule("audit"), tables.Orphans{}),
	} {
		t.Run(name, func(t *testing.T) {
			onOneBackend(t, lab.NFTables, func(h *lab.Host) {
				k := writtenTables{h, new(nft.Conn), want}
				defer k.conn.Close()
				k.mend()
				equal(h, "chains that differ after they were written", k.mend(), "")
				body(k)
			})
		})
	}
}

type writtenTables struct {
	*lab.Host
	conn *nft.Conn
	want []nft.Table
}

// mend makes the kernel match, and names the chains that differed, in order.
func (k writtenTables) mend() string {
	k.T.Helper()
	differences, err := k.conn.Compare(k.T.Context(), "", k.want)
	k.Must(err)
	_, err = k.conn.Write(k.T.Context(), differences...)
	k.Must(err)
	var chains []string
	for _, d := range differences {
		for _, c := range d.Chains {
			chains = append(chains, spelled(d.TableID)+" "+c.Name)
		}
		if !d.Empty() && len(d.Chains) == 0 {
			chains = append(chains, spelled(d.TableID))
		}
	}
	slices.Sort(chains)
	return strings.Join(chains, ", ")
}

func spelled(id nft.TableID) string {
	if id.Family == nftables.TableFamilyBridge {
		return "bridge " + id.Name
	}
	return "inet " + id.Name
}

func TestSavedTablesAreNoDrift(t *testing.T) {
	forEachKindOfTable(t, func(k writtenTables) {
		// In a bridge table nft loads a test that also admits VLAN tags, which is drift.
		table := spelled(k.want[0].TableID)
		k.Sh("nft list table " + table + " >/run/lab/saved; nft delete table " + table + "; nft -f /run/lab/saved")
		equal(k.Host, "chains that differ", k.mend(), "")
	})
}

// ruleEdits each change what a rule does, and keep its comment.
var ruleEdits = []struct{ what, pattern, replacement string }{
	{"a verdict", `\bdrop\b`, "accept"},
	{"another verdict", `\b(accept|return|masquerade)\b( to :[0-9-]+)?`, "drop"},
	{"the way to a chain", `\bgoto\b`, "jump"},
	{"an address", `addr (!= )?10\.`, "addr ${1}9."},
	{"a prefix's length", `\.0/20`, ".0/21"},
	{"a range's end", `\.255 `, ".254 "},
	{"a field", `\bsaddr (@|1|f|!)`, "daddr $1"},
	{"a negation", `(addr|name|kind) != `, "$1 "},
	{"a lookup's sense", `(name|addr) @`, "$1 != @"},
	{"a link", `"(br1|lan0|vlan)"`, `"other"`},
	{"a set", `@(links|containers|peers|plugs)(_v4)? `, "@other_$1 "},
	{"a port", `dport (53|4789|5432)\b`, "dport 1"},
	{"a state", `established,related`, "established,related,new"},
	{"a mark", `0x0000(0020|1000)`, "0x00000040"},
	{"a translation", `(snat ip to) 10\.64\.1\.1`, "$1 10.64.1.2"},
	{"a set of its own", `^`, "meta skuid { 1, 2 } "},
	{"a chain of its own", `\bdrop$`, "jump { counter; }"},
	{"one more match", `^`, "meta skuid 0 "},
}

// otherSets have the types of those that an edit replaces.
var otherSets = map[string]string{"links": "ifname", "plugs": "ifname", "containers": "ipv4_addr", "peers": "ipv4_addr"}

func TestEditedRulesAreMended(t *testing.T) {
	listedRule := regexp.MustCompile(`^\t\t(.*?)( comment ".*")? # handle (\d+)$`)
	forEachKindOfTable(t, func(k writtenTables) {
		before := k.Rules()
		for _, table := range k.want {
			made := 0
			for _, edit := range ruleEdits {
				pattern := regexp.MustCompile(edit.pattern)
				var script, edited []string
				// One rule of each chain is edited, and each chain must then be found to differ.
				for _, block := range strings.Split(k.Sh("nft -a list table "+spelled(table.TableID)), "\tchain ")[1:] {
					chain := spelled(table.TableID) + " " + strings.Fields(block)[0]
					for _, line := range slices.Backward(strings.Split(block, "\n")) {
						rule := listedRule.FindStringSubmatch(line)
						if rule != nil && pattern.MatchString(rule[1]) {
							text := pattern.ReplaceAllString(rule[1], edit.replacement)
							script = append(script, fmt.Sprintf("replace rule %s handle %s %s%s", chain, rule[3], text, rule[2]))
							edited = append(edited, chain)
							break
						}
					}
				}
				if len(script) == 0 {
					continue
				}
				made++
				for name, kind := range otherSets {
					script = slices.Insert(script, 0, fmt.Sprintf("add set %s other_%s { type %s; }", spelled(table.TableID), name, kind))
				}
				feed(k.Host, "nft -f -", strings.Join(script, "\n"))
				slices.Sort(edited)
				equal(k.Host, "chains that differ in "+edit.what, k.mend(), strings.Join(edited, ", "))
			}
			equal(k.Host, "at least six kinds of edit apply", made >= 6, true)
		}
		equal(k.Host, "the mended rules", k.Rules(), before)
	})
}

// Release 1.1.0 had a checksum for a comment on the rules that now have none.
func TestCommentsOfEarlierReleasesAreNoDrift(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		k := writtenTables{h, new(nft.Conn), backend.TransitTables(everyBackendRule())}
		defer k.conn.Close()
		k.mend()
		replaceRule(h, "inet nomad_cni_transit from_v4", "@links_v4", `iifname @links_v4 goto to_v4 comment "8a610b2a"`)
		equal(h, "chains that differ", k.mend(), "")
	})
}

func TestCountedPacketsAreNoDrift(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		k := writtenTables{h, new(nft.Conn), backend.TransitTables(everyBackendRule())}
		defer k.conn.Close()
		k.mend()
		replaceRule(h, "inet nomad_cni_transit to_v4", "@links_v4", "oifname @links_v4 counter packets 7 bytes 700 drop")
		equal(h, "chains that differ", k.mend(), "")
		contains(h, h.Sh("nft list chain inet nomad_cni_transit to_v4"), "packets 7 bytes 700")
	})
}

// replaceRule replaces the first rule of a chain that has the phrase, and keeps its comment.
func replaceRule(h *lab.Host, chain, phrase, rule string) {
	h.T.Helper()
	for line := range strings.Lines(h.Sh("nft -a list chain " + chain)) {
		if strings.Contains(line, phrase) {
			words := strings.Fields(line)
			comment := regexp.MustCompile(`comment "[^"]*"`).FindString(line)
			feed(h, "nft -f -", fmt.Sprintf("replace rule %s handle %s %s %s", chain, words[len(words)-1], rule, comment))
			return
		}
	}
	h.T.Fatalf("no rule of %s has %q", chain, phrase)
}

func TestRepairClosesWhatAnEditedRuleOpened(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		_, inner, _ := innerNetwork(h, "db0", "", 51)
		h.WritePolicy(dbPolicy("api"))
		n := h.Network("apps", builtin, lab.PolicyKey, `"allowFrom": ["192.0.2.0/24"]`)
		n.Add(h.Container("web", 8080).As("prod/web"))
		db := n.Add(h.Container("db").As("prod/db"))
		outsider := n.Add(h.Container("outsider").As("dev/web"))

		replaceRule(h, "inet nomad_cni guard", "not in allowFrom", "counter")
		replaceRule(h, "inet nomad_cni_transit to_v4", "@links_v4", "oifname @links_v4 counter accept")
		replaceRule(h, "inet "+tables.TableName(lab.PolicyFile)+" deny_ingress", "\tdrop", "accept")
		h.Far.Reaches(lab.HostV4, 8080, "web")
		h.LAN.Reaches(inner, lab.Port, "db0")
		outsider.Reaches(db.IP(), lab.Port, "db")

		contains(h, operate(h, "repair"), "nomad_cni/guard", "rules in nomad_cni_transit", "rules for the policy")
		h.Far.Misses(lab.HostV4, 8080)
		h.LAN.Misses(inner, lab.Port)
		outsider.Misses(db.IP(), lab.Port)
	})
}
