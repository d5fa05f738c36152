package nftables

import (
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/nft/nfttest"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

var prefix = netip.MustParsePrefix

func bridgeSubnet() model.Subnet {
	return model.Subnet{
		Backend: model.NFTables, Prefix: prefix("10.1.0.0/24"), Link: "br0",
		Routed: true, Masquerade: true, SNAT: portmap.SNATHairpin,
	}
}

func TestRules(t *testing.T) {
	limited := bridgeSubnet()
	limited.AllowFrom = []netip.Prefix{prefix("192.0.2.0/24")}
	limited.Ingress = model.IngressPublished
	indirect := model.Subnet{Backend: model.NFTables, Prefix: prefix("2001:db8::9/128"), Indirect: true, KeepSourceOn: "lan0"}
	resolver := model.Listener{Protocol: portmap.UDP, At: netip.MustParseAddrPort("127.0.0.53:53")}

	for _, c := range []struct {
		name   string
		rules  model.Rules
		chains []string
		want   string
	}{
		{
			"localhost is guarded on every veth",
			model.Rules{LoopbackGuards: []model.LoopbackGuard{{Backend: model.NFTables, Link: model.PTPLinks}}},
			[]string{"loopback"}, `
			chain loopback: filter at input -150
				nfproto ipv4 saddr 127.0.0.0/8 iifname veth* drop
				nfproto ipv4 daddr 127.0.0.0/8 iifname veth* ct status has snat,dnat return
				nfproto ipv4 daddr 127.0.0.0/8 iifname veth* drop`,
		}, {
			"a listener of the host's comes before the maps",
			model.Rules{Exemptions: []model.Exemption{{Listener: resolver, Backend: model.NFTables, Container: netip.MustParseAddr("10.1.0.2")}}},
			[]string{"output"}, `
			chain output: nat at output -110
				nfproto ipv4 daddr 127.0.0.53/32 l4proto udp dport 53 return
				fib daddr type != local return
				nfproto ipv4 dnat to daddr . l4proto . dport map @hostip_ports4
				nfproto ipv4 dnat to l4proto . dport map @ports4
				nfproto ipv6 daddr != ::1/128 dnat to daddr . l4proto . dport map @hostip_ports6
				nfproto ipv6 daddr != ::1/128 dnat to l4proto . dport map @ports6`,
		}, {
			"a bridge with allowFrom and only published ports",
			model.Rules{Subnets: []model.Subnet{limited}},
			[]string{"guard", "postrouting"}, `
			chain guard: filter at forward -150
				nfproto ipv4 ct status & assured,dnat assured return
				nfproto ipv4 daddr 10.1.0.0/24 oifname br0 ct status has dnat ct direction original ct original daddr 127.0.0.0/8 drop
				nfproto ipv4 saddr 10.1.0.0/24 iifname br0 l4proto tcp tcp flags & 0x06 0x02 tcp option 2 set hton(rt mtu)
				nfproto ipv4 daddr 10.1.0.0/24 oifname br0 l4proto tcp tcp flags & 0x06 0x02 tcp option 2 set hton(rt mtu)
				nfproto ipv4 saddr 10.1.0.0/24 iifname br0 oifname != br0 ct state has invalid drop
				nfproto ipv4 saddr 192.0.2.0/24 daddr 10.1.0.0/24 oifname br0 ct status has dnat ct direction original return
				nfproto ipv4 daddr 10.1.0.0/24 iifname != br0 oifname br0 ct status has dnat ct direction original drop
				nfproto ipv4 daddr 10.1.0.0/24 oifname br0 ct status has dnat return
				nfproto ipv4 daddr 10.1.0.0/24 iifname != br0 oifname br0 ct state has invalid,new,untracked drop
			chain postrouting: nat at postrouting 110
				nfproto ipv4 saddr 10.1.0.0/24 daddr 10.1.0.0/24 ct status has dnat ct direction original masquerade
				nfproto ipv4 saddr 127.0.0.0/8 daddr 10.1.0.0/24 oifname br0 ct status has dnat ct direction original masquerade
				nfproto ipv4 saddr 10.1.0.0/24 daddr 224.0.0.0/4 return
				nfproto ipv4 saddr 10.1.0.0/24 daddr != 10.1.0.0/24 oifname != br0 masquerade`,
		}, {
			"a container whose replies bypass the host",
			model.Rules{Subnets: []model.Subnet{indirect}},
			[]string{"guard", "postrouting"}, `
			chain guard: filter at forward -150
				nfproto ipv6 ct status has assured return
				nfproto ipv6 saddr 2001:db8::9/128 ct status has dnat l4proto tcp tcp flags & 0x06 0x02 tcp option 2 set hton(rt mtu)
				nfproto ipv6 daddr 2001:db8::9/128 ct status has dnat l4proto tcp tcp flags & 0x06 0x02 tcp option 2 set hton(rt mtu)
				nfproto ipv6 daddr 2001:db8::9/128 iifname != lan0 ct status has dnat ct direction original mark set mark & 0xffffdfff ^ 0x2000
			chain postrouting: nat at postrouting 110
				nfproto ipv6 daddr 2001:db8::9/128 mark has 0x2000 ct status has dnat ct direction original masquerade
				nfproto ipv6 daddr 2001:db8::9/128 fib saddr type local ct status has dnat ct direction original masquerade
				nfproto ipv6 saddr 2001:db8::9/128 daddr 2001:db8::9/128 ct status has dnat ct direction original masquerade`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			table := tableInUse(c.rules)
			nfttest.Expect(t, nfttest.Chains(t, table, c.chains...), c.want)
		})
	}
}

func TestPortElements(t *testing.T) {
	anywhere := portmap.Mapping{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80}
	onOneAddr := anywhere
	onOneAddr.HostIP = netip.MustParseAddr("192.0.2.1")
	set := func(backend model.Backend, m portmap.Mapping, targets ...netip.Prefix) model.PortSet {
		return model.PortSet{Backend: backend, Mappings: []portmap.Mapping{m}, Targets: targets}
	}
	older, newer := prefix("10.1.0.2/24"), prefix("10.1.0.3/24")

	for _, c := range []struct {
		name        string
		newestFirst []model.PortSet
		want        string
	}{
		{"both families", []model.PortSet{set(model.NFTables, anywhere, older, prefix("fd00::2/64"))}, `
			ports4: tcp . 8080 -> 10.1.0.2 . 80
			ports6: tcp . 8080 -> fd00::2 . 80`},
		{"the newest gets a port", []model.PortSet{set(model.NFTables, anywhere, newer), set(model.NFTables, anywhere, older)}, `
			ports4: tcp . 8080 -> 10.1.0.3 . 80`},
		{"iptables' ports are left to it", []model.PortSet{set(model.IPTables, anywhere, newer), set(model.NFTables, anywhere, older)}, ""},
		{"unless our wildcard would win", []model.PortSet{set(model.IPTables, onOneAddr, newer), set(model.NFTables, anywhere, older)}, `
			hostip_ports4: 192.0.2.1 . tcp . 8080 -> 10.1.0.3 . 80
			ports4: tcp . 8080 -> 10.1.0.2 . 80`},
	} {
		t.Run(c.name, func(t *testing.T) {
			rules := model.Rules{PortSets: c.newestFirst}
			table, needed := tableInUse(rules), len(Tables(rules)) > 0
			nfttest.Expect(t, nfttest.Elements(t, table), c.want)
			if needed != (c.want != "") {
				t.Errorf("needed is %t", needed)
			}
		})
	}
}

func TestOnlyPortsChangeInPlace(t *testing.T) {
	tables := func(rules model.Rules) []nft.Table {
		return []nft.Table{tableInUse(rules)}
	}
	idle := model.Rules{Subnets: []model.Subnet{bridgeSubnet()}}
	busy := idle
	busy.PortSets = []model.PortSet{{
		Backend: model.NFTables, Targets: []netip.Prefix{prefix("10.1.0.2/24")},
		Mappings: []portmap.Mapping{{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80}},
	}}
	if differences, ok := nft.Between(tables(idle), tables(busy)); !ok || len(differences[0].Missing) != 1 {
		t.Errorf("a new port gives %+v, %t", differences, ok)
	}
	if _, ok := nft.Between(tables(model.Rules{}), tables(busy)); ok {
		t.Error("a new subnet is taken for a change of elements")
	}
}

// tableInUse returns the table as it is while some network relies on the backend.
func tableInUse(rules model.Rules) nft.Table {
	rules.Chains = []model.SharedChains{{Backend: model.NFTables, Family: model.IPv4}}
	return Tables(rules)[0]
}
