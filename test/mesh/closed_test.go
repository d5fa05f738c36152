package mesh

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const sinkPort = 5002

// arrives reports whether a datagram from a namespace gets to a container, whether or not a
// reply could come back. source may be empty.
func (f *fixture) arrives(from *lab.Netns, source string, to *lab.Container) bool {
	f.T.Helper()
	var sink net.PacketConn
	f.Must(to.Do(func() (err error) {
		sink, err = new(net.ListenConfig).ListenPacket(f.T.Context(), "udp4", fmt.Sprint(":", sinkPort))
		return err
	}))
	defer sink.Close()
	f.Must(from.Do(func() error {
		conn, err := net.DialUDP("udp4", &net.UDPAddr{IP: net.ParseIP(source)}, &net.UDPAddr{IP: net.ParseIP(to.IP()), Port: sinkPort})
		if err == nil {
			_, err = conn.Write([]byte("injected"))
			err = errors.Join(err, conn.Close())
		}
		return err
	}))
	f.Must(sink.SetReadDeadline(time.Now().Add(time.Second)))
	_, _, err := sink.ReadFrom(make([]byte, 16))
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		f.Must(err)
	}
	return err == nil
}

// Each way in is tried again without our table and the tunnel's guard, to show that nothing else has closed it.
func TestOnlyPeersGetIn(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(site.Range4, `"vni": 77`), `"ingress": "published"`)
		stranger := f.node("stranger", site.East, 9)
		plain := f.Network("plain")
		other := n.b.Add(plain, n.b.Container("other"))
		mac := strings.TrimSpace(n.a.Sh("cat /sys/class/net/nbv-mesh/address"))
		tunnel := func(from *lab.Netns, source string) {
			from.Sh(fmt.Sprintf(`ip link add fake up type vxlan id 77 dstport 4789 remote %s; ip addr add %s/32 dev fake
				ip route add %s dev fake; ip neigh add %[3]s lladdr %s dev fake`, n.a.V4(), source, n.ca.IP(), mac))
		}
		unused := func(node *site.Node, last int) string {
			return strings.TrimSuffix(node.Gateways(name)[0], "1") + fmt.Sprint(last)
		}
		own, onTheLAN := n.add(n.a, "own", "prod/own"), f.node("forger", site.East, 8)
		ways := []struct {
			what, source string
			from         *lab.Netns
		}{
			{"a stranger's tunnel", unused(n.c, 200), stranger.Netns},
			{"a tunnel from a peer's container", unused(n.c, 201), n.cc.Netns},
			{"a tunnel from a container of another network on a peer", unused(n.c, 202), other.Netns},
			{"a tunnel from the node's own container", unused(n.c, 203), own.Netns},
			{"a distant node's address on the LAN", unused(n.c, 204), onTheLAN.Netns},
			{"the node's own subnet on the LAN", unused(n.a, 205), onTheLAN.Netns},
		}
		for _, way := range ways[:4] {
			tunnel(way.from, way.source)
		}
		onTheLAN.Sh(fmt.Sprintf("ip addr add %s/32 dev lo; ip addr add %s/32 dev lo; ip route add %s via %s", ways[4].source, ways[5].source, n.ca.IP(), n.a.V4()))
		n.a.Sh("echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter; for f in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$f; done")
		for _, way := range ways {
			equal(t, way.what+" gets in", f.arrives(way.from, way.source, n.ca), false)
		}
		equal(t, "a routed client gets in", f.arrives(onTheLAN.Netns, "", n.ca), false)
		other.Misses(n.cc.IP(), lab.Port)
		other.Reaches(n.c.V4(), 8080, n.cc.ID)

		for _, node := range n.nodes() {
			node.KillAgent()
			node.Sh("nft delete table inet nomad_cni_cluster_mesh")
		}
		for _, way := range ways[:4] {
			equal(t, way.what+" gets in without the table", f.arrives(way.from, way.source, n.ca), false)
		}

		// A link that is made by hand has no guard.
		n.a.Sh(fmt.Sprintf("ip link del nbv-mesh; ip link add nbv-mesh address %s up type vxlan id 77 dstport 4789", mac))
		for _, way := range ways {
			equal(t, way.what+" gets in without the table and the guard", f.arrives(way.from, way.source, n.ca), true)
		}
	})
}

// A packet for a part of the range that no node has must not follow the default route.
func TestUnclaimedSubnetsLeadNowhere(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		network, a := f.Network(name, clusterKey(dualStack)), f.node("a", site.East, 1)
		site.Join(name, a)
		c := a.Add(network, a.Container("c"))
		for _, addr := range []string{unclaimed(a).Addr().Next().String(), "fd64:0:0:ffff::2"} {
			f.Sh("ip addr add " + addr + " dev lo")
			c.Misses(addr, lab.Port)
			a.Misses(addr, lab.Port)
		}
	})
}
