package nftables

import (
	"testing"

	"nomad-bridge-cni/internal/linux/nft/nfttest"
	"nomad-bridge-cni/internal/model"
)

func TestTransitTable(t *testing.T) {
	if tables := TransitTables(model.Rules{Subnets: []model.Subnet{bridgeSubnet()}}); len(tables) > 0 {
		t.Errorf("nothing is closed, but got %v", tables)
	}
	closed := model.Transit{Family: model.IPv4, Links: []string{"eth0", "lan0"}, Bridges: []string{"lan0"}, Forwarding: []string{"eth0"}}
	table := TransitTables(model.Rules{Transit: []model.Transit{closed}})[0]
	nfttest.Expect(t, nfttest.Chains(t, table), `
		chain forward: filter at forward -140
			nfproto ipv4 goto from_v4
		chain from_v4
			iifname @forwarding_v4 accept
			iifname @links_v4 goto to_v4
			iifkind vlan goto to_v4
			iifkind bond goto to_v4
			iifkind team goto to_v4
			iifkind != device accept
			goto to_v4
		chain to_v4
			iifname . oifname @bridges_v4 accept
			oifname @links_v4 counter drop
			oifkind vlan counter drop
			oifkind bond counter drop
			oifkind team counter drop
			oifkind != device accept
			counter drop`)
	nfttest.Expect(t, nfttest.Elements(t, table), `
		links_v4: eth0
		links_v4: lan0
		forwarding_v4: eth0
		bridges_v4: lan0 . lan0`)
}

func TestContainersPassTheTransitTable(t *testing.T) {
	part := model.Subnet{Prefix: prefix("10.1.0.8/29"), Link: "br0", Routed: true, Part: true}
	for _, c := range []struct {
		name    string
		subnets []model.Subnet
		want    string
	}{
		{"a bridge, once for all its copies and parts", []model.Subnet{bridgeSubnet(), part, bridgeSubnet()}, `
			iifname br0 nfproto ipv4 saddr 10.1.0.0/24 accept
			oifname br0 nfproto ipv4 daddr 10.1.0.0/24 accept`},
		{"ptp", []model.Subnet{{Prefix: prefix("fd00::/64"), Routed: true}}, `
			iifname veth* nfproto ipv6 saddr fd00::/64 accept
			oifname veth* nfproto ipv6 daddr fd00::/64 accept`},
		{"a LAN, only through mapped ports", []model.Subnet{{Prefix: prefix("192.0.2.0/24"), Link: "lan0"}}, `
			ct status has dnat nfproto ipv4 saddr 192.0.2.0/24 accept
			ct status has dnat nfproto ipv4 daddr 192.0.2.0/24 accept`},
	} {
		t.Run(c.name, func(t *testing.T) {
			table := TransitTables(model.Rules{Subnets: c.subnets, Transit: []model.Transit{{Family: model.IPv6}}})[0]
			nfttest.Expect(t, nfttest.Chains(t, table, "forward"), "chain forward: filter at forward -140"+c.want+"\nnfproto ipv6 goto from_v6")
		})
	}
}
