package mesh

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

func TestContainersSeeEachOther(t *testing.T) {
	lab.Parallel(t)
	for _, c := range []struct {
		name     string
		firewall lab.Firewall
		keys     []string
		// near is the path between the nodes of one LAN.
		near string
	}{
		{"ipv4", lab.IPTablesNFT, []string{clusterKey(site.Range4)}, "direct"},
		{"ipv6", lab.NFTables, []string{clusterKey(site.Range6)}, "direct"},
		{"dual-builtin-legacy", lab.IPTablesLegacy, []string{clusterKey(dualStack), `"builtin": true, "ingress": "published"`}, "direct"},
		{"dual-builtin-always", lab.NFTables, []string{clusterKey(dualStack, `"tunnel": "always", "vni": 7, "port": 8472`),
			`"builtin": true, "ingress": "published", "allowFrom": ["192.0.2.0/24", "198.51.100.0/24", "2001:db8::/32"]`}, "vxlan"},
	} {
		t.Run(c.name, func(t *testing.T) {
			run(t, c.firewall, func(f *fixture) {
				n := f.trio(c.keys...)
				f.Must(site.Connected(n.ca, n.cb, n.cc))
				n.checkEverythingElseWorks()
				n.checkListing(c.near)
				for _, node := range n.nodes() {
					if report := node.Doctor("--probe"); len(report.Findings) > 0 || len(report.Peers) != 3*len(n.ca.Result.IPs) {
						t.Errorf("doctor on %s: %+v", node.Name, report)
					}
				}
			})
		})
	}
}

// addrLike returns the one of two addresses that has the family of a third.
func addrLike(addr, v4, v6 string) string {
	if netip.MustParseAddr(addr).Is4() {
		return v4
	}
	return v6
}

func (t *trio) checkEverythingElseWorks() {
	empty := t.node("empty", site.West, 4) // it has never had a container
	empty.StartAgent()
	site.Converge(name, append(t.nodes(), empty)...)
	for node, c := range map[*site.Node]*lab.Container{t.a: t.ca, t.b: t.cb, t.c: t.cc} {
		for _, addr := range site.AddrsOf(c) {
			own, router := addrLike(addr, node.V4(), node.V6()), addrLike(addr, node.LAN.V4(site.Router), node.LAN.V6(site.Router))
			for _, host := range append(t.nodes(), empty) {
				t.Must(host.ReachAsItself(addr, lab.Port, c.ID))
				host.Reaches(own, 8080, c.ID)
			}
			for _, client := range []*lab.Netns{t.ca.Netns, t.cb.Netns, t.cc.Netns, t.Netns} {
				client.Reaches(own, 8080, c.ID)
			}
			answer, err := c.Ask(lab.TCP, router, lab.Port)
			t.Must(err)
			equal(t.T, "the source that the outside sees", answer.Client.String(), own)
		}
	}
	// A health check may bind the node's own address.
	t.Must(t.a.Do(func() error {
		conn, err := net.DialUDP("udp", &net.UDPAddr{IP: net.ParseIP(addrLike(t.cc.IP(), t.a.V4(), t.a.V6()))}, &net.UDPAddr{IP: net.ParseIP(t.cc.IP()), Port: lab.Port})
		if err == nil {
			_, err = lab.Exchange(conn, 3*time.Second)
			err = errors.Join(err, conn.Close())
		}
		return err
	}))
}

func (t *trio) checkListing(near string) {
	table := strings.Join(strings.Fields(t.a.Run(site.Agent, "nodes")), " ")
	for node, path := range map[*site.Node]string{t.a: "this node", t.b: near, t.c: "vxlan"} {
		subnet, addr := node.Subnets(name)[0], node.V4()
		if path == "direct" {
			addr = addrLike(subnet.Addr().String(), addr, node.V6())
		}
		contains(t.T, table, fmt.Sprintf("%s %s %s", subnet, addr, path))
	}
}

// Nothing tells a sender that its packets are too large, and the first distant peer changes no MTU.
func TestNodesDifferInMTU(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		network := f.Network(name, clusterKey(dualStack))
		big, small, far := f.node("big", site.East, 1), f.node("small", site.East, 2), f.node("far", site.West, 3)
		for node, mtu := range map[*site.Node]int{big: 1500, small: 1400, far: 1360} {
			node.Sh(fmt.Sprint("ip link set eth0 mtu ", mtu))
			f.Sh(fmt.Sprint("ip link set dev ", node.Name, " mtu ", mtu))
		}
		f.Sh("ip link set east mtu 1500")
		site.Join(name, big, small)
		first := big.Add(network, big.Container("first"))
		far.StartAgent()
		site.Converge(name, big, small, far)
		containers := []*lab.Container{first, big.Add(network, big.Container("second")), small.Add(network, small.Container("third")), far.Add(network, far.Container("fourth"))}
		for i, mtu := range []int{1450, 1450, 1350, 1310} {
			contains(t, containers[i].Sh("ip link show eth0"), fmt.Sprint(" mtu ", mtu, " "))
		}
		f.Must(site.Connected(containers...))
		for _, peer := range big.Doctor("--probe").Peers {
			equal(t, "a full-size packet to "+peer.Node, fmt.Sprint(peer.Size, " ", peer.Result), map[string]string{"small": "1350 answered", "far": "1310 answered"}[peer.Node])
		}
	})
}

func TestNodesWithOnlyIPv6(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		network := f.Network(name, clusterKey(dualStack, fmt.Sprintf(`"nomad": {"address": "http://[%s]:4646", "tokenFile": %q}`, site.East.V6(site.Router), tokenFile)))
		nodes := []*site.Node{f.node("a", site.East, 1), f.node("b", site.East, 2), f.node("c", site.West, 3)}
		for _, n := range nodes {
			n.Sh("ip -4 addr flush dev eth0")
		}
		site.Join(name, nodes...)
		var containers []*lab.Container
		for _, n := range nodes {
			containers = append(containers, n.Add(network, n.Container("c"+n.Name)))
		}
		contains(t, containers[0].Sh("ip link show eth0"), " mtu 1430 ")
		f.Must(site.Connected(containers...))

		// IPv6 does not keep the tunnel to its own link's default route.
		a := nodes[0]
		f.plug(a, "wwan0", 1500)
		a.Sh("ip -6 route add default via fe80::1 dev wwan0 metric 10")
		f.pasteFix(a, a.Doctor(), "route-wrong", "keeps to eth0", "out of wwan0")
		f.Must(site.Connected(containers...))
	})
}

func TestWithoutATunnel(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		network := f.Network(name, clusterKey(site.Range4, `"tunnel": "never"`))
		a, b, far := f.node("a", site.East, 1), f.node("b", site.East, 2), f.node("far", site.West, 3)
		site.Join(name, a, b)
		ca, cb := a.Add(network, a.Container("ca")), b.Add(network, b.Container("cb"))
		contains(t, ca.Sh("ip link show eth0"), " mtu 1500 ")
		equal(t, "tunnels", a.Sh("ip link show type vxlan"), "")
		far.StartAgent()
		a.AwaitProblem(name, "path", `node "far"`, `"tunnel": "never"`)
		f.Must(site.Connected(ca, cb))
	})
}

// Another program's rule masquerades all that leaves, as firewalld's does for a zone, and
// another tunnel has our port.
func TestBesideOthersMasqueradingAndTunnels(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		n := f.trio(clusterKey(site.Range4), `"portConflict": "newest"`)
		for i, node := range []*site.Node{n.a, n.c} {
			other := []*site.Node{n.c, n.a}[i]
			node.Sh(fmt.Sprintf(`iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE; iptables -t nat -A POSTROUTING -o nbv-mesh -j MASQUERADE
				iptables -t mangle -A FORWARD -o nbv-mesh -j MARK --set-xmark 0x2000/0x2000
				ip link add other up type vxlan id 1 dstport 4789 remote %s; ip addr add 172.20.0.%d/24 dev other`, other.V4(), i+1))
		}
		// With that key, a job may even map the tunnel's port.
		greedy := n.add(n.c, "greedy", "prod/greedy", 4789)
		f.Must(site.Connected(n.ca, n.cb, n.cc))
		n.c.Del(n.network, greedy)
		f.Eventually(func() error { return n.a.Reach("172.20.0.2", lab.Port, "c") })
	})
}
