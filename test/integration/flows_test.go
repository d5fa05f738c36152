package integration

import (
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// peerPort is where the LAN's end of a UDP conversation listens.
const peerPort = 4000

func listenUDP(h *lab.Host, n *lab.Netns, port int) (conn *net.UDPConn) {
	h.T.Helper()
	h.Must(n.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: port})
		return err
	}))
	return conn
}

// send returns the source from which a datagram has arrived, or "" if it has not.
func send(h *lab.Host, from *net.UDPConn, host string, port int, to *net.UDPConn) string {
	h.T.Helper()
	_, err := from.WriteToUDPAddrPort([]byte("?"), netip.AddrPortFrom(netip.MustParseAddr(host), uint16(port)))
	h.Must(err)
	h.Must(to.SetDeadline(time.Now().Add(3 * time.Second)))
	_, source, err := to.ReadFromUDPAddrPort(make([]byte, 1))
	if err != nil {
		return ""
	}
	return netip.AddrPortFrom(source.Addr().Unmap(), source.Port()).String()
}

// startedFlows reports whether the host tracks a flow that began at addr.
func startedFlows(h *lab.Host, addr string) bool {
	h.T.Helper()
	flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
	h.Must(err)
	return slices.ContainsFunc(flows, func(f *netlink.ConntrackFlow) bool { return f.Forward.SrcIP.String() == addr })
}

// A service that talks from the port that it publishes, as SIP, gossip and VPNs do, leaves
// a masqueraded flow that would take all of its peer's datagrams to that port.
func TestUDPPeerReachesTheReplacement(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n, peer := h.Network("apps", dualStack), listenUDP(h, h.LAN, peerPort)
		stock := stockNetwork(h, "stock", bridge("stock0", "10.3.0.0/24"))
		bystander := n.Add(h.Container("bystander"))
		send(h, listenUDP(h, bystander.Netns, 5999), lab.LANV4, peerPort, peer)

		del := func(c *lab.Container, _ *net.UDPConn) { n.Del(c) }
		die := func(c *lab.Container, socket *net.UDPConn) { h.Must(socket.Close()); c.Die() }
		collect := func(c *lab.Container, socket *net.UDPConn) { die(c, socket); operate(h, "gc") }
		// A small table is read as text, a larger one is dumped, and a crowded one in parts.
		tracked := 0
		crowd := func(entries int, leave func(*lab.Container, *net.UDPConn)) func(*lab.Container, *net.UDPConn) {
			return func(c *lab.Container, socket *net.UDPConn) {
				for sender := listenUDP(h, h.Netns, 0); tracked < entries; tracked++ {
					_, err := sender.WriteToUDP(nil, &net.UDPAddr{IP: net.ParseIP(lab.LANV4), Port: 10000 + tracked})
					h.Must(err)
				}
				leave(c, socket)
			}
		}
		for i, way := range []struct {
			name      string
			network   *lab.Network
			published bool
			leave     func(*lab.Container, *net.UDPConn)
		}{
			{"deleted", n, true, del},
			{"unpublished", n, false, del},
			{"collected", n, false, collect},
			{"dead", n, true, die},
			{"outranked", n, true, func(*lab.Container, *net.UDPConn) {}},
			{"stock", stock, false, collect},
			{"dumped", n, true, crowd(600, del)},
			{"filtered", n, false, del},
			{"crowded", n, true, crowd(4200, del)},
		} {
			port := 5060 + i
			mappings := []lab.Mapping{{HostPort: port, ContainerPort: port, Protocol: "udp"}}
			old, next := h.Container(way.name), h.Container("after-"+way.name)
			if next.Mappings = mappings; way.published {
				old.Mappings = mappings
			}
			paths := [][2]string{{lab.LANV4, lab.HostV4}, {lab.LANV6, lab.HostV6}}
			if way.network.Add(old); old.IP6() == "" {
				paths = paths[:1]
			}
			socket := listenUDP(h, old.Netns, port)
			for _, path := range paths {
				equal(h, way.name+": the source", send(h, socket, path[0], peerPort, peer), netip.AddrPortFrom(netip.MustParseAddr(path[1]), uint16(port)).String())
			}
			way.leave(old, socket)
			socket = listenUDP(h, n.Add(next).Netns, port)
			for _, path := range paths {
				equal(h, way.name+": the replacement hears "+path[0], send(h, peer, path[1], port, socket) != "", true)
			}
		}
		equal(h, "the bystander's flow is left", startedFlows(h, bystander.IP()), true)

		// Only a walk of the table would find this flow, and a silent container needs none.
		silent := n.Add(h.Container("silent"))
		from, to := net.ParseIP(silent.IP()).To4(), net.ParseIP(lab.LANV4).To4()
		h.Must(netlink.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, &netlink.ConntrackFlow{
			FamilyType: unix.AF_INET, TimeOut: 300,
			Forward: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: from, SrcPort: 1, DstIP: to, DstPort: 2},
			Reverse: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: to, SrcPort: 2, DstIP: from, DstPort: 1},
		}))
		n.Del(silent)
		equal(h, "DEL has spared itself the walk", startedFlows(h, silent.IP()), true)
	})
}
