package overlay

import (
	"encoding/json"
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
func tablesOf(tunnel topology.Tunnel, peers ...topology.Node) []nft.Table {
	ranges := []topology.Range{{Subnet: netip.MustParsePrefix("10.64.0.0/12"), NodePrefix: 24}}
	return Tables([]topology.Mesh{{Peers: peers, Membership: topology.Membership{
		Network: "apps", Interface: "eth0",
		Cluster: topology.Cluster{Ranges: ranges, Tunnel: tunnel, VNI: 7, Port: 4789},
		Self:    topology.Node{Subnets: prefixes("10.64.1.0/24"), Addrs: prefixes("192.0.2.1/24")},
	}}}, nil, nil)
}

func TestRules(t *testing.T) {
	for _, c := range []struct {
		name   string
		tunnel topology.Tunnel
		chains []string
		want   string
	}{
		{"without a tunnel", topology.TunnelNever, nil, `
			chain prerouting: filter at prerouting -300
				nfproto ipv4 saddr 10.64.0.0/12 fib saddr . iif oif missing counter drop
			chain to_ports: nat at prerouting -99
				nfproto ipv4 daddr 10.64.0.0/12 daddr & 0.0.0.255 != 0.0.0.1 accept
				nfproto ipv4 saddr 10.64.1.0/24 fib daddr type != local goto to_peer_v4
			chain to_peer_v4
				nfproto ipv4 dnat to daddr . l4proto . dport map @ports_v4
				nfproto ipv4 dnat to daddr map @gateways_v4
			chain no_relay: nat at postrouting -199
				nfproto ipv4 saddr != 10.64.1.0/24 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 fib saddr type != local counter drop
			chain postrouting: nat at postrouting 99
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 saddr 10.64.1.0/24 snat to saddr
				nfproto ipv4 daddr 10.64.0.0/12 daddr != 10.64.1.0/24 snat to 10.64.1.1
				nfproto ipv4 daddr @listing_peers_v4 l4proto tcp sport 61000-65535 fib saddr type local snat to saddr . 32768 . 60999
				nfproto ipv4 daddr @listing_peers_v4 l4proto udp sport 61000-65535 fib saddr type local snat to saddr . 32768 . 60999
				nfproto ipv4 daddr @listing_peers_v4 l4proto sctp sport 61000-65535 fib saddr type local snat to saddr . 32768 . 60999`},
		{"with a tunnel", topology.TunnelAuto, []string{"prerouting", "to_tunnel", "output", "from_tunnel"}, `
			chain prerouting: filter at prerouting -300
				iifname nbv-apps goto from_tunnel
				l4proto udp dport 4789 vni 7 goto to_tunnel
				nfproto ipv4 saddr 10.64.0.0/12 fib saddr . iif oif missing counter drop
			chain from_tunnel
				mark set mark & 0xfdffffff
				l4proto udp dport 4789 vni 7 counter drop
				nfproto ipv4 saddr 10.64.0.0/12 saddr != 10.64.1.0/24 accept
				counter drop
			chain to_tunnel
				iifname eth0 nfproto ipv4 saddr @peers_v4 notrack accept
				counter drop
			chain output: filter at output -300
				l4proto udp dport 4789 vni 7 oifname eth0 notrack accept
				l4proto udp dport 4789 vni 7 counter drop`},
	} {
		t.Run(c.name, func(t *testing.T) {
			nfttest.Expect(t, nfttest.Chains(t, tablesOf(c.tunnel)[0], c.chains...), c.want)
		})
	}
}

func TestPeersAreElements(t *testing.T) {
	alone := tablesOf(topology.TunnelAuto)
	joined := tablesOf(topology.TunnelAuto, topology.Node{Addrs: prefixes("192.0.2.2/24", "2001:db8::2/64")})
	nfttest.Expect(t, nfttest.Elements(t, joined[0]), `
		peers_v4: 192.0.2.2
		peers_v6: 2001:db8::2`)
	if _, onlyElements := nft.Between(alone, joined); !onlyElements {
		t.Error("a new peer changes the design")
	}
	if _, onlyElements := nft.Between(alone, tablesOf(topology.TunnelNever)); onlyElements {
		t.Error("another kind of tunnel leaves the design as it is")
	}
}

func TestPeersPortsAreTranslated(t *testing.T) {
	docker, floating := netip.MustParseAddr("172.17.0.1"), netip.MustParseAddr("192.0.2.99")
	upgraded, old := node(2, "192.0.2.2/24"), node(3, "192.0.2.3/24")
	upgraded.Release, upgraded.Lists, upgraded.OtherAddrs = "2.0.0", true, []netip.Addr{docker, floating}
	m := meshOf(topology.TunnelAuto, upgraded, old)
	m.Self.OtherAddrs = []netip.Addr{docker}

	list := topology.PeerContainers{Network: m.Network, Subnets: upgraded.Subnets}
	// Another network's container has port 53 at the floating address.
	const ports = `["tcp 0.0.0.0:8080 10.64.2.2:80", "tcp 192.0.2.2:8080 10.64.2.3:81", "udp 0.0.0.0:53 10.64.2.2:53", "udp 192.0.2.99:53"]`
	if err := json.Unmarshal([]byte(ports), &list.Ports); err != nil {
		t.Fatal(err)
	}
	table := Tables([]topology.Mesh{m}, []topology.PeerContainers{list}, []string{m.Network})[0]
	nfttest.Expect(t, nfttest.Elements(t, table), `
		peers_v4: 192.0.2.2
		peers_v4: 192.0.2.3
		listing_peers_v4: 10.64.2.1
		listing_peers_v4: 172.17.0.1
		listing_peers_v4: 192.0.2.2
		listing_peers_v4: 192.0.2.99
		listing_peers_v6: fd64:0:0:2::1
		gateways_v4: 192.0.2.3 -> 10.64.3.1
		ports_v4: 192.0.2.2 . tcp . 8080 -> 10.64.2.3 . 81
		ports_v4: 192.0.2.2 . udp . 53 -> 10.64.2.2 . 53
		ports_v4: 192.0.2.99 . tcp . 8080 -> 10.64.2.2 . 80
		ports_v4: 10.64.2.1 . tcp . 8080 -> 10.64.2.2 . 80
		ports_v4: 10.64.2.1 . udp . 53 -> 10.64.2.2 . 53`)

	moved := movedPorts{}
	moved.add(nft.Difference{Missing: table.Elements})
	if len(moved) != 2 || moved[netip.MustParseAddrPort("192.0.2.2:53")].to != netip.MustParseAddrPort("10.64.2.2:53") {
		t.Errorf("the UDP ports that have moved are %v", moved)
	}
}
