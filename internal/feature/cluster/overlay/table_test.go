package overlay

import (
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/nft/nfttest"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// tablesOf returns those of the node that has 10.64.1.0/24 of 10.64.0.0/12.
func tablesOf(tunnel topology.Tunnel, policy bool, peers ...topology.Node) []nft.Table {
	ranges := []topology.Range{{Subnet: netip.MustParsePrefix("10.64.0.0/12"), NodePrefix: 24}}
	return Tables([]topology.Mesh{{Peers: peers, Membership: topology.Membership{
		Network: "apps", Interface: "eth0",
		Cluster: topology.Cluster{Ranges: ranges, Tunnel: tunnel, VNI: 7, Port: 4789, Policy: policy},
		Self:    topology.Node{Subnets: prefixes("10.64.1.0/24"), Addrs: prefixes("192.0.2.1/24")},
	}}})
}

func TestRules(t *testing.T) {
	for _, c := range []struct {
		name   string
		tunnel topology.Tunnel
		policy bool
		chains []string
		want   string
	}{
		{"without a tunnel", topology.TunnelNever, false, nil, `
			chain prerouting: filter at prerouting -300
				nfproto ipv4 saddr 10.64.0.0/12 fib saddr . iif oif missing counter drop
			chain forward: filter at forward -145
				ct state has established,related accept
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 saddr != 10.64.1.0/24 counter drop
			chain postrouting: nat at postrouting 99
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 saddr 10.64.1.0/24 snat to saddr
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 snat to 10.64.1.1`},
		{"with a tunnel", topology.TunnelAuto, false, []string{"prerouting", "to_tunnel", "output", "from_tunnel", "to_nodes"}, `
			chain prerouting: filter at prerouting -300
				l4proto udp dport 4789 vni 7 goto to_tunnel
				iifname nbv-apps goto from_tunnel
				nfproto ipv4 saddr 10.64.0.0/12 fib saddr . iif oif missing counter drop
			chain to_tunnel
				iifname eth0 nfproto ipv4 saddr @peers_v4 notrack accept
				counter drop
			chain output: filter at output -300
				l4proto udp dport 4789 vni 7 oifname eth0 notrack accept
				l4proto udp dport 4789 vni 7 counter drop
			chain from_tunnel
				nfproto ipv4 saddr 10.64.0.0/12 saddr != 10.64.1.0/24 accept
				counter drop`},
		{"with a tunnel and a policy", topology.TunnelAuto, true, []string{"from_tunnel", "forward", "to_nodes", "postrouting"}, `
			chain from_tunnel
				nfproto ipv4 saddr 10.64.0.0/12 saddr != 10.64.1.0/24 accept
				nfproto ipv4 saddr @peers_v4 mark set mark & 0xffffefff ^ 0x1000 accept
				counter drop
			chain forward: filter at forward -145
				nfproto ipv4 saddr 10.64.1.0/24 daddr @peers_v4 mark set mark & 0xffffefff
				iifname nbv-apps mark set mark & 0xffffefff
				ct state has established,related accept
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 saddr != 10.64.1.0/24 counter drop
			chain to_nodes: filter at prerouting -90
				nfproto ipv4 saddr 10.64.1.0/24 daddr @peers_v4 ct direction original ct status lacks snat mark set mark & 0xffffefff ^ 0x1000
			chain postrouting: nat at postrouting 99
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 saddr 10.64.1.0/24 snat to saddr
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 snat to 10.64.1.1
				nfproto ipv4 saddr 10.64.1.0/24 daddr @peers_v4 snat to saddr`},
	} {
		t.Run(c.name, func(t *testing.T) {
			nfttest.Expect(t, nfttest.Chains(t, tablesOf(c.tunnel, c.policy)[0], c.chains...), c.want)
		})
	}
}

func TestPeersAreElements(t *testing.T) {
	alone := tablesOf(topology.TunnelAuto, false)
	joined := tablesOf(topology.TunnelAuto, false, topology.Node{Addrs: prefixes("192.0.2.2/24", "2001:db8::2/64")})
	nfttest.Expect(t, nfttest.Elements(t, joined[0]), `
		peers_v4: 192.0.2.2
		peers_v6: 2001:db8::2`)
	if _, onlyElements := nft.Between(alone, joined); !onlyElements {
		t.Error("a new peer changes the design")
	}
	if _, onlyElements := nft.Between(alone, tablesOf(topology.TunnelNever, false)); onlyElements {
		t.Error("another kind of tunnel leaves the design as it is")
	}
}
