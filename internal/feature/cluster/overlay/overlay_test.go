package overlay

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

const carrierIndex, tunnelIndex = 2, 3

// node returns the one with 10.64.SLOT.0/24 and fd64:0:0:SLOT::/64.
func node(slot int, addrs ...string) topology.Node {
	subnets := prefixes(fmt.Sprintf("10.64.%d.0/24", slot), fmt.Sprintf("fd64:0:0:%d::/64", slot))
	return topology.Node{Subnets: subnets, Addrs: prefixes(addrs...), MTU: 1500}
}

var (
	self = node(1, "192.0.2.1/24", "2001:db8::1/64")
	near = node(2, "192.0.2.2/24", "2001:db8::2/64")
	far  = node(3, "198.51.100.3/24", "2001:db8:1::3/64")
	// nearIPv4 is on the same link, where it has no IPv6 address.
	nearIPv4 = node(4, "192.0.2.4/24")
	farIPv6  = node(5, "2001:db8:1::5/64")
)

func meshOf(tunnel topology.Tunnel, peers ...topology.Node) topology.Mesh {
	ranges := []topology.Range{
		{Subnet: netip.MustParsePrefix("10.64.0.0/12"), NodePrefix: 24},
		{Subnet: netip.MustParsePrefix("fd64::/48"), NodePrefix: 64},
	}
	c := topology.Cluster{Ranges: ranges, Tunnel: tunnel, VNI: 7, Port: 4789}
	return topology.Mesh{Membership: topology.Membership{Network: "apps", Interface: "eth0", Cluster: c, Self: self}, Peers: peers}
}

func expectLines(t *testing.T, got []string, want string) {
	t.Helper()
	var wanted []string
	for line := range strings.Lines(strings.TrimSpace(want)) {
		wanted = append(wanted, strings.TrimSpace(line))
	}
	if !slices.Equal(got, wanted) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(wanted, "\n"))
	}
}

func TestPathTo(t *testing.T) {
	for name, c := range map[string]struct {
		tunnel     topology.Tunnel
		peer       topology.Node
		ipv4, ipv6 Path
		fix        string
	}{
		"on the same link":            {topology.TunnelAuto, near, Direct, Direct, ""},
		"on it with one family":       {topology.TunnelAuto, nearIPv4, Direct, "vxlan", ""},
		"within only our prefix":      {topology.TunnelAuto, node(2, "192.0.2.2/32"), "vxlan", "vxlan", ""},
		"beyond a router":             {topology.TunnelAuto, far, "vxlan", "vxlan", ""},
		"always, on the same link":    {topology.TunnelAlways, near, "vxlan", "vxlan", ""},
		"never, on the same link":     {topology.TunnelNever, near, Direct, Direct, ""},
		"never, beyond a router":      {topology.TunnelNever, far, NoPath, NoPath, "put the nodes on one link"},
		"with another first family":   {topology.TunnelAuto, farIPv6, NoPath, NoPath, "give both nodes an IPv4 address"},
		"with this node's IP address": {topology.TunnelAuto, node(2, "192.0.2.1/24"), NoPath, NoPath, "cluster.interface"},
	} {
		t.Run(name, func(t *testing.T) {
			here := meshOf(c.tunnel).Membership
			there := here
			there.Self = c.peer
			for i, want := range []Path{c.ipv4, c.ipv6} {
				out, back := PathTo(here, c.peer, c.peer.Subnets[i]), PathTo(there, self, self.Subnets[i])
				if out != want || back != want {
					t.Errorf("%s: got %s out and %s back, want %s", c.peer.Subnets[i], out, back, want)
				}
			}
			if fix := NoPathFix(here, c.peer); !strings.Contains(fix, c.fix) {
				t.Errorf("the fix is %q, want %q in it", fix, c.fix)
			}
		})
	}
}

func TestContainerMTU(t *testing.T) {
	for name, c := range map[string]struct {
		tunnel     topology.Tunnel
		node       topology.Node
		link, want int
	}{
		"without a tunnel":        {topology.TunnelNever, near, 1500, 1500},
		"with one over IPv4":      {topology.TunnelAuto, near, 1500, 1450},
		"with one over IPv6":      {topology.TunnelAlways, farIPv6, 1500, 1430},
		"too small for IPv6":      {topology.TunnelAuto, near, 1300, 1280},
		"greater than any packet": {topology.TunnelNever, near, 65536, 65535},
	} {
		c.node.MTU = c.link
		if got := ContainerMTU(meshOf(c.tunnel).Cluster, c.node); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestPublish(t *testing.T) {
	for name, c := range map[string]struct {
		tunnel    topology.Tunnel
		mac, want string
	}{
		"on Ethernet":                   {topology.TunnelAuto, "02:00:00:00:00:01", "[192.0.2.1/24 2001:db8::1/64]"},
		"on a link without a MAC":       {topology.TunnelAuto, "", "[192.0.2.1/32 2001:db8::1/128]"},
		"on that, but without a tunnel": {topology.TunnelNever, "", "[192.0.2.1/24 2001:db8::1/64]"},
	} {
		var carrier model.Link
		carrier.MAC = c.mac
		if got := fmt.Sprint(Publish(meshOf(c.tunnel).Cluster, self, carrier).Addrs); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func describeRoute(r TaggedRoute) string {
	if r.Link == 0 {
		return fmt.Sprint("unreachable ", r.Dst)
	}
	link := map[int]string{carrierIndex: "eth0", tunnelIndex: "tunnel"}[r.Link]
	text := fmt.Sprintf("%s via %s dev %s src %s mtu %d", r.Dst, r.Gateway, link, r.Src, r.MTU)
	if r.OnLink {
		text += " onlink"
	}
	return text
}

func TestRoutes(t *testing.T) {
	addr := func(text string, link int) rtnl.Addr {
		return rtnl.Addr{Prefix: netip.MustParsePrefix(text), Link: link}
	}
	const bridgeIndex = 4
	onlyIPv4 := []rtnl.Addr{addr("192.0.2.1/24", carrierIndex), addr("10.64.1.1/24", bridgeIndex)}
	all := append(slices.Clone(onlyIPv4), addr("2001:db8::1/64", carrierIndex), addr("fd64:0:0:1::1/64", bridgeIndex))
	tentative := slices.Clone(all)
	tentative[3].Flags = unix.IFA_F_TENTATIVE
	narrow := far
	narrow.MTU = 1400
	up := tunnel{index: tunnelIndex}

	for name, c := range map[string]struct {
		mesh  linkedMesh
		addrs []rtnl.Addr
		want  string
	}{
		"each path, with the lesser MTU": {linkedMesh{meshOf(topology.TunnelAuto, near, narrow, farIPv6), detour{}, up, carrierIndex}, all, `
			unreachable 10.64.0.0/12
			10.64.2.0/24 via 192.0.2.2 dev eth0 src 10.64.1.1 mtu 1450
			10.64.3.0/24 via 10.64.3.1 dev tunnel src 10.64.1.1 mtu 1350 onlink
			unreachable fd64::/48
			fd64:0:0:2::/64 via 2001:db8::2 dev eth0 src fd64:0:0:1::1 mtu 1450
			fd64:0:0:3::/64 via fe80::26e:a:4003 dev tunnel src fd64:0:0:1::1 mtu 1350`},
		"with only IPv4": {linkedMesh{meshOf(topology.TunnelAuto, near), detour{}, up, carrierIndex}, onlyIPv4, `
			unreachable 10.64.0.0/12
			10.64.2.0/24 via 192.0.2.2 dev eth0 src 10.64.1.1 mtu 1450
			unreachable fd64::/48`},
		"with the links down": {linkedMesh{Mesh: meshOf(topology.TunnelAuto, near, far)}, all, `
			unreachable 10.64.0.0/12
			unreachable fd64::/48`},
		"with a tentative gateway": {linkedMesh{meshOf(topology.TunnelNever, near), detour{}, tunnel{}, carrierIndex}, tentative, `
			unreachable 10.64.0.0/12
			10.64.2.0/24 via 192.0.2.2 dev eth0 src 10.64.1.1 mtu 1500
			unreachable fd64::/48`},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			for _, route := range wantedRoutes([]linkedMesh{c.mesh}, c.addrs) {
				got = append(got, describeRoute(route))
			}
			expectLines(t, got, c.want)
		})
	}
}

func TestVXLANNeighbours(t *testing.T) {
	var got []string
	for _, n := range (vxlan{}).neighbours(meshOf(topology.TunnelAuto, near, far, nearIPv4, farIPv6), 0) {
		if n.inFDB {
			got = append(got, fmt.Sprintf("fdb %s dst %s", net.HardwareAddr(n.mac), n.addr))
		} else {
			got = append(got, fmt.Sprintf("%s lladdr %s", n.addr, net.HardwareAddr(n.mac)))
		}
	}
	expectLines(t, got, `
		fdb 02:6e:00:0a:40:03 dst 198.51.100.3
		10.64.3.1 lladdr 02:6e:00:0a:40:03
		fe80::26e:a:4003 lladdr 02:6e:00:0a:40:03
		fdb 02:6e:00:0a:40:04 dst 192.0.2.4
		fe80::26e:a:4004 lladdr 02:6e:00:0a:40:04`)
}

// A peer that has moved keeps its MAC. Deleting its old entry would delete the new one.
func TestAReplacedEntryIsNotStale(t *testing.T) {
	entry := func(mac, addr string) neighbour {
		return neighbour{inFDB: true, mac: mac, addr: netip.MustParseAddr(addr)}
	}
	kept, moved, gone := entry("a", "192.0.2.2"), entry("b", "192.0.2.33"), entry("c", "192.0.2.4")
	missing, stale := differ([]neighbour{kept, moved}, []neighbour{kept, entry("b", "192.0.2.3"), gone}, neighbour.key)
	if !slices.Equal(missing, []neighbour{moved}) || !slices.Equal(stale, []neighbour{gone}) {
		t.Errorf("missing %v, stale %v", missing, stale)
	}
}
