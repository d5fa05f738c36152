package tables

import (
	"net/netip"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/nft/nfttest"
	"nomad-bridge-cni/internal/model"
)

const (
	allowAll   = `{"version": 1}`
	isolated   = `{"version": 1, "isolateNamespaces": true}`
	dbForAPI   = `{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}], "ports": ["5432/tcp"]}]}]}`
	apiToRange = `{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "api"}, "egress": [{"to": [{"cidr": "198.51.100.0/24"}], "ports": ["443/tcp", "8000-8010/tcp"]}]}]}`
)

var (
	addr   = netip.MustParseAddr
	subnet = netip.MustParsePrefix("10.64.1.0/24")
)

// onBridge returns a realm with one IPv4 network.
func onBridge(text string, members ...spec.Member) spec.Realm {
	return spec.Realm{
		File: "/etc/policy.json", Text: text, Members: members, Families: []model.Family{model.IPv4},
		Bridges: []string{"br0"}, Subnets: []netip.Prefix{subnet}, Gateways: []netip.Addr{addr("10.64.1.1")},
	}
}

func onPTP(text string) spec.Realm {
	realm := onBridge(text)
	realm.Bridges = nil
	realm.PTP = realm.Subnets
	return realm
}

// inCluster makes the realm's network a cluster network.
func inCluster(realm spec.Realm, containers ...model.Container) spec.Realm {
	realm.Remote = []model.RemoteNetwork{{
		Ranges: []model.Span{{Whole: netip.MustParsePrefix("10.64.0.0/12"), Own: subnet}},
		Nodes:  []model.RemoteNode{{Addrs: []netip.Addr{addr("192.0.2.2")}}}, Containers: containers,
	}}
	return realm
}

func prod(job string) model.Job { return model.Job{Namespace: "prod", ID: job} }

func member(job, veth, ip string) spec.Member {
	pair := spec.VethPair{Veth: veth, MAC: "02:00:00:00:00:0a", Bridge: "br0"}
	return spec.Member{Job: prod(job), Addrs: []netip.Addr{addr(ip)}, Veths: []spec.VethPair{pair}}
}

func elsewhere(job, ip string) model.Container {
	return model.Container{Job: prod(job), Addrs: []netip.Addr{addr(ip)}}
}

func of(realm spec.Realm) []nft.Table { return Of([]spec.Realm{realm}, Orphans{}) }

// readable puts words in the place of the hashes in the names of sets and chains.
func readable(t *testing.T, realm spec.Realm, listing string) string {
	t.Helper()
	l, err := layoutOf(realm.File, realm.Text)
	if err != nil {
		t.Fatal(err)
	}
	names := []string{newGroup(nil).set, "nobody"}
	for selector, g := range l.single {
		names = append(names, g.set, selector.Job)
	}
	for _, d := range spec.Directions() {
		names = append(names, l.index.multicastSet(d), "open_"+d.String())
	}
	for _, b := range l.buckets[spec.Egress][spec.CIDRPeer] {
		names = append(names, "ports_"+shortHash(b.grants[0].ports.String()), "ports")
	}
	return strings.NewReplacer(names...).Replace(listing)
}

func TestInetRules(t *testing.T) {
	for _, c := range []struct {
		name   string
		realm  spec.Realm
		chains []string
		want   string
	}{
		{"unknown containers are closed", onBridge(allowAll), []string{"closed", "screen", "forward_out", "forward_in"}, `
			chain closed
				jump discovery
				counter drop
			chain screen
				nfproto ipv4 iifname . saddr @origins_v4 return
				nfproto ipv4 saddr @containers_v4 goto closed
				nfproto ipv6 iifname . saddr @origins_v6 return
				nfproto ipv6 saddr @containers_v6 goto closed
				iifname br0 goto closed
				iifname veth* nfproto ipv4 saddr 10.64.1.0/24 goto closed
			chain forward_out: filter at forward -140
				ct mark 0x6e626370 goto ended
				ct state has established,related accept
				jump screen
				nfproto ipv4 saddr @nobody_v4 goto from_job_v4
			chain forward_in: filter at forward -139
				ct state has established,related accept
				nfproto ipv4 daddr @identified_v4 goto to_job_v4
				nfproto ipv4 daddr @containers_v4 accept
				oifname br0 pkttype != broadcast pkttype != multicast goto closed`},
		{"ptp checks each veth's source", onPTP(allowAll), []string{"prerouting", "from_veth"}, `
			chain prerouting: filter at prerouting -300
				iifname != veth* accept
				nfproto ipv4 iifname . saddr @origins_v4 accept
				iifname veth* iifname @plugs goto from_veth
			chain from_veth
				nfproto ipv6 l4proto icmpv6 type 133-134 drop
				nfproto ipv4 iifname . saddr @origins_v4 accept
				nfproto ipv6 iifname . saddr @origins_v6 accept
				jump discovery
				iifname @forged
				drop`},
		{"ingress from a job", onBridge(dbForAPI), []string{"deny_ingress", "to_job_v4", "ingress_job0_v4"}, `
			chain deny_ingress
				jump discovery
				nfproto ipv4 saddr . daddr @self_v4 accept
				nfproto ipv4 daddr @denied_ingress_v4
				nfproto ipv4 l4proto tcp update @denied_flows_v4 { saddr . daddr . l4proto . dport }
				nfproto ipv4 l4proto udp update @denied_flows_v4 { saddr . daddr . l4proto . dport }
				nfproto ipv4 l4proto sctp update @denied_flows_v4 { saddr . daddr . l4proto . dport }
				nfproto ipv4 l4proto != tcp l4proto != udp l4proto != sctp update @denied_portless_flows_v4 { saddr . daddr . l4proto }
				drop
			chain to_job_v4
				nfproto ipv4 daddr @db_v4 jump ingress_job0_v4
				nfproto ipv4 daddr != @db_v4 accept
				goto deny_ingress
			chain ingress_job0_v4
				nfproto ipv4 daddr @db_v4 saddr @api_v4 l4proto tcp dport 5432 accept`},
		{"namespaces are isolated", onBridge(isolated), []string{"isolate_v4", "to_job_v4"}, `
			chain isolate_v4
				nfproto ipv4 priority set saddr map @namespace_of0_v4 daddr . priority != @in_namespace0_v4 priority set 0 goto deny_ingress
				nfproto ipv4 priority set saddr map @namespace_of1_v4 daddr . priority != @in_namespace1_v4 priority set 0 goto deny_ingress
				priority set 0
			chain to_job_v4
				nfproto ipv4 saddr @identified_v4 jump isolate_v4
				nfproto ipv4 daddr != @nobody_v4 accept
				goto deny_ingress`},
		{"egress to a range, which holds no containers", onBridge(apiToRange), []string{"to_host_v4", "from_job_v4", "egress_cidr0_v4"}, `
			chain to_host_v4
				goto deny_egress
			chain from_job_v4
				nfproto ipv4 saddr @api_v4 daddr != @containers_v4 jump egress_cidr0_v4
				goto deny_egress
			chain egress_cidr0_v4
				nfproto ipv4 daddr 198.51.100.0/24 saddr @api_v4 jump ports`},
		{"an unknown end on another node is refused", inCluster(onPTP(allowAll)), []string{"forward_out", "to_mapped_port_v4"}, `
			chain forward_out: filter at forward -140
				ct mark 0x6e626370 goto ended
				ct state has established,related accept
				jump screen
				nfproto ipv4 saddr 10.64.0.0/12 saddr != 10.64.1.0/24 daddr != @containers_v4 accept
				nfproto ipv4 saddr 10.64.0.0/12 saddr != 10.64.1.0/24 saddr != @identified_v4 saddr != @remote_outsiders_v4 saddr != @remote_nodes_v4 goto deny_ingress
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 daddr != @identified_v4 daddr != @remote_outsiders_v4 daddr != @remote_nodes_v4 saddr @containers_v4 goto deny_egress
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 saddr != 10.64.1.0/24 saddr @containers_v4 goto deny_egress
				nfproto ipv4 ct status has dnat jump to_mapped_port_v4
				nfproto ipv4 saddr @nobody_v4 goto from_job_v4
			chain to_mapped_port_v4
				nfproto ipv4 saddr != 10.64.0.0/12 saddr @remote_nodes_v4 daddr @containers_v4 l4proto tcp sport 61000-65535 goto deny_ingress
				nfproto ipv4 saddr != 10.64.0.0/12 saddr @remote_nodes_v4 daddr @containers_v4 l4proto udp sport 61000-65535 goto deny_ingress
				nfproto ipv4 saddr != 10.64.0.0/12 saddr @remote_nodes_v4 daddr @containers_v4 l4proto sctp sport 61000-65535 goto deny_ingress
				nfproto ipv4 saddr != 10.64.0.0/12 saddr @remote_nodes_unaware_v4 daddr @containers_v4 goto deny_ingress
				nfproto ipv4 saddr != 10.64.0.0/12 saddr @remote_nodes_v4 daddr @containers_v4 ct original daddr != @remote_nodes_told_v4 goto deny_ingress
				nfproto ipv4 saddr != 10.64.0.0/12 saddr @remote_nodes_v4 daddr @containers_v4 ct label set`},
		{"containers get source ports of their own", inCluster(onPTP(allowAll)), []string{"source_ports", "to_node_v4"}, `
			chain source_ports: nat at postrouting 98
				nfproto ipv4 daddr != 10.64.0.0/12 daddr @remote_nodes_v4 goto to_node_v4
			chain to_node_v4
				nfproto ipv4 saddr @containers_v4 l4proto tcp masquerade to 61000 . 65535
				nfproto ipv4 saddr @containers_v4 l4proto udp masquerade to 61000 . 65535
				nfproto ipv4 saddr @containers_v4 l4proto sctp masquerade to 61000 . 65535`},
		{"a range holds no node and none of their containers", inCluster(onPTP(apiToRange)), []string{"from_job_v4"}, `
			chain from_job_v4
				nfproto ipv4 saddr @api_v4 daddr != @containers_v4 daddr != @identified_v4 daddr != @remote_outsiders_v4 daddr != @remote_nodes_v4 jump egress_cidr0_v4
				goto deny_egress`},
	} {
		t.Run(c.name, func(t *testing.T) {
			nfttest.Expect(t, readable(t, c.realm, nfttest.Chains(t, of(c.realm)[0], c.chains...)), c.want)
		})
	}
}

func TestBridgeRules(t *testing.T) {
	realm := onBridge(allowAll)
	listing := nfttest.Chains(t, of(realm)[1], "prerouting", chainFromUnknown, chainFlood, "forward")
	nfttest.Expect(t, readable(t, realm, listing), `
		chain prerouting: filter at prerouting -300
			ether type ip iifname . ether saddr . saddr @sources_v4 accept
			ether type ip6 iifname . ether saddr . saddr @sources_v6 goto from_global
			ether type ip6 iifname . ether saddr . saddr @link_local goto from_link_local
			ether type arp iifname . ether saddr . arp saddr @sources_v4 accept
			iifname @plugs goto forgery
			iifname veth* goto from_unknown
		chain from_unknown
			ether saddr @macs drop
			ether type arp arp saddr @containers_v4 drop
			ether type ip saddr @containers_v4 drop
			ether type ip6 saddr @containers_v6 drop
		chain flood
			ether type ip6 l4proto icmpv6 type 135-136 accept
			ether type ip6 l4proto icmpv6 type 131-132 accept
			ether type ip6 l4proto icmpv6 type 143 accept
			iifname @open_egress oifname @open_ingress accept
			iifname @plugs drop
			oifname @plugs drop
		chain forward: filter at forward -300
			ether type ip oifname . ether daddr . daddr @sources_v4 accept
			ether type ip6 oifname . ether daddr . daddr @sources_v6 accept
			ether type arp accept
			ether daddr has 01:00:00:00:00:00 goto flood
			ether type ip6 l4proto icmpv6 type 135-136 oifname . ether daddr . daddr @link_local accept
			oifname @plugs counter drop`)
}

func TestAuditModeDropsNothing(t *testing.T) {
	tables := of(inCluster(onBridge(strings.Replace(dbForAPI, "{", `{"mode": "audit", `, 1))))
	listing := nfttest.Chains(t, tables[0]) + nfttest.Chains(t, tables[1])
	if strings.Contains(listing, "drop") || strings.Contains(listing, "reject") {
		t.Errorf("a rule stops packets:\n%s", listing)
	}
	if !strings.Contains(listing, `limit rate 10 burst 50 log "nomad-bridge-cni audit ingress: "`) {
		t.Errorf("no rule logs:\n%s", listing)
	}
}

func TestElements(t *testing.T) {
	db := member("db", "veth1", "10.64.1.2")
	realm := inCluster(onBridge(dbForAPI, db), elsewhere("api", "10.64.2.2"), elsewhere("db", "10.64.2.3"))
	tables := of(realm)
	nfttest.Expect(t, readable(t, realm, nfttest.Elements(t, tables[0])), `
		db_v4: 10.64.1.2 (veth1)
		containers_v4: 10.64.1.2 (veth1)
		identified_v4: 10.64.1.2 (veth1)
		denied_ingress_v4: 10.64.1.2 (veth1)
		denied_egress_v4: 10.64.1.2 (veth1)
		self_v4: 10.64.1.2 . 10.64.1.2 (veth1)
		plugs: veth1 (veth1)
		forged: veth1 (veth1)
		origins_v4: br0 . 10.64.1.2 (veth1)
		remote_nodes_v4: 192.0.2.2
		api_v4: 10.64.2.2 (other node)
		identified_v4: 10.64.2.2 (other node)
		db_v4: 10.64.2.3 (other node)
		identified_v4: 10.64.2.3 (other node)`)
	nfttest.Expect(t, readable(t, realm, nfttest.Elements(t, tables[1])), `
		containers_v4: 10.64.1.1
		plugs: veth1 (veth1)
		forged: veth1 (veth1)
		macs: 02:00:00:00:00:0a (veth1)
		containers_v4: 10.64.1.2 (veth1)
		sources_v4: veth1 . 02:00:00:00:00:0a . 10.64.1.2 (veth1)
		open_egress: veth1 (veth1)`)
}

func TestWhichTablesARealmHas(t *testing.T) {
	for name, c := range map[string]struct {
		realm  spec.Realm
		tables int
	}{
		"a bridge":    {onBridge(allowAll), 2},
		"ptp":         {onPTP(allowAll), 1},
		"no networks": {spec.Realm{File: "/etc/policy.json", Text: allowAll}, 0},
	} {
		if got := len(of(c.realm)); got != c.tables {
			t.Errorf("%s: got %d tables, want %d", name, got, c.tables)
		}
	}
}

func TestElementsComeFromTheIndex(t *testing.T) {
	parsed := onBridge(dbForAPI, member("db", "veth1", "10.64.1.2"))
	indexed := parsed
	indexed.Index, _ = Index(parsed.File, parsed.Text)
	indexed.Text = "not a policy"
	want, got := of(parsed)[0], of(indexed)[0]
	if _, err := got.Design.Build(); err == nil {
		t.Error("a faulty text was built")
	}
	got.Design = want.Design
	nfttest.Expect(t, nfttest.Elements(t, got), nfttest.Elements(t, want))
}

func TestSharedMACHasTwoOwners(t *testing.T) {
	first, second := member("db", "veth1", "10.64.1.2"), member("api", "veth2", "10.64.1.3")
	owners := nft.CountOwners(of(onBridge(allowAll, first, second)))
	if _, ok := owners.Replace(of(onBridge(allowAll, second)), of(onBridge(allowAll))); ok {
		t.Error("a sample may delete a MAC that another container has")
	}
	if _, ok := owners.Replace(of(onBridge(allowAll, first, second)), of(onBridge(allowAll, first))); !ok {
		t.Error("a sample of both containers is refused")
	}
}
