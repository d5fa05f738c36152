package integration

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// station is a container's or a gateway's place on a link.
type station struct {
	mac               net.HardwareAddr
	v4, v6, linkLocal netip.Addr
}

func stationOf(h *lab.Host, n *lab.Netns, name string) (s station) {
	h.T.Helper()
	h.Eventually(func() error {
		return n.Do(func() error {
			link, err := net.InterfaceByName(name)
			if err != nil {
				return err
			}
			addrs, err := link.Addrs()
			for _, a := range addrs {
				switch addr := netip.MustParsePrefix(a.String()).Addr(); {
				case addr.Is4():
					s.v4 = addr
				case addr.IsLinkLocalUnicast():
					s.linkLocal = addr
				default:
					s.v6 = addr
				}
			}
			if s.mac = link.HardwareAddr; !s.linkLocal.IsValid() {
				return errors.New("no link-local address")
			}
			return err
		})
	})
	return s
}

func be16(n int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(n)) }

func checksum(data []byte) []byte {
	sum := 0
	for i, b := range data {
		sum += int(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return be16(^sum)
}

// ipPacket returns the EtherType and the packet. It fills in the checksum at sumAt of body.
func ipPacket(src, dst netip.Addr, protocol byte, body []byte, sumAt int) []byte {
	addrs := slices.Concat(src.AsSlice(), dst.AsSlice())
	copy(body[sumAt:], checksum(slices.Concat(addrs, be16(int(protocol)), be16(len(body)), body)))
	if src.Is6() {
		return slices.Concat(be16(unix.ETH_P_IPV6), []byte{0x60, 0, 0, 0}, be16(len(body)), []byte{protocol, 255}, addrs, body)
	}
	header := slices.Concat([]byte{0x45, 0}, be16(20+len(body)), []byte{0, 0, 0, 0, 64, protocol, 0, 0}, addrs)
	copy(header[10:], checksum(header))
	return slices.Concat(be16(unix.ETH_P_IP), header, body)
}

const forgeryPort = 7000

// A packet carries its label, by which a listener knows it.
type packet func(label string) []byte

func datagram(src, dst netip.Addr) packet {
	return func(label string) []byte {
		// Each label has a source port of its own, so that none follows another's flow.
		port := 1024 + int(binary.BigEndian.Uint16(checksum([]byte(label))))%60000
		return ipPacket(src, dst, unix.IPPROTO_UDP, slices.Concat(be16(port), be16(forgeryPort), be16(8+len(label)), be16(0), []byte(label)), 6)
	}
}

func icmpv6(src, dst netip.Addr, kind byte, target netip.Addr) packet {
	return func(label string) []byte {
		return ipPacket(src, dst, unix.IPPROTO_ICMPV6, slices.Concat([]byte{kind, 0, 0, 0, 0, 0, 0, 0}, target.AsSlice(), []byte(label)), 2)
	}
}

func arpReply(sender net.HardwareAddr, claimed netip.Addr, to station) packet {
	return func(label string) []byte {
		return slices.Concat(be16(unix.ETH_P_ARP), []byte{0, 1, 8, 0, 6, 4, 0, 2}, sender, claimed.AsSlice(), to.mac, to.v4.AsSlice(), []byte(label))
	}
}

// fragment returns the first eight bytes of an ICMPv6 packet's body, or the rest, as a fragment.
func fragment(p packet, first bool) packet {
	return func(label string) []byte {
		const bodyAt, firstSize = 2 + 40, 8
		whole := p(label)
		header, body, place := whole[:bodyAt], whole[bodyAt+firstSize:], firstSize
		if first {
			body, place = whole[bodyAt:bodyAt+firstSize], 1
		}
		copy(header[2+4:], append(be16(8+len(body)), unix.IPPROTO_FRAGMENT))
		return slices.Concat(header, []byte{unix.IPPROTO_ICMPV6, 0}, be16(place), []byte{0, 0, 0, byte(len(label))}, body)
	}
}

func tagged(p packet) packet {
	return func(label string) []byte { return slices.Concat(be16(unix.ETH_P_8021Q), be16(0), p(label)) }
}

// wire opens a container's eth0 for whole frames.
func wire(h *lab.Host, c *lab.Container) (fd int) {
	h.T.Helper()
	h.Must(c.Do(func() error {
		link, err := net.InterfaceByName("eth0")
		if err == nil {
			fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		}
		if err != nil {
			return err
		}
		return unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: link.Index, Protocol: binary.NativeEndian.Uint16(be16(unix.ETH_P_ALL))})
	}))
	return fd
}

// Audit mode shows that each of these frames does arrive where nothing drops it.
func TestPolicyCannotBeGotRound(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.Sh(`cd /proc/sys/net; echo 0 | tee bridge/bridge-nf-call-ip*tables ipv4/conf/*/rp_filter`)
		const text = `{"version": 1, "rules": [
			{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}, {"cidr": "203.0.113.0/24"}]}]},
			{"select": {"namespace": "dev"}, "egress": [{"to": [{"namespace": "prod", "job": "api"}, {"cidr": "198.51.100.0/24"}]}]}]}`
		h.WritePolicy(text)
		apps, routed := h.Network("apps", lab.PolicyKey, openIngress, dualStack), h.Network("routed", lab.PolicyKey, openIngress, delegates(ptpLink))
		containers := []*lab.Container{h.Container("db").As("prod/db"), h.Container("api").As("prod/api"), h.Container("web").As("prod/web"), h.Container("dev").As("dev/x"), h.Container("ptp").As("dev/x")}
		together(h, len(containers), func(i int) error {
			return map[bool]*lab.Network{true: apps, false: routed}[i < 4].TryAdd(containers[i])
		})
		var at [5]station
		var wires [5]int
		for i, c := range containers {
			at[i], wires[i] = stationOf(h, c.Netns, "eth0"), wire(h, c)
		}
		const db, api, web, dev, ptp, host = 0, 1, 2, 3, 4, 5
		gateway, router := stationOf(h, h.Netns, "nomad-cni0"), stationOf(h, h.Netns, containers[ptp].Result.Interfaces[0].Name)
		hostSocket, err := net.ListenUDP("udp", &net.UDPAddr{Port: forgeryPort})
		h.Must(err)
		for _, c := range containers { // the host and the bridge learn where each is
			h.Reaches(c.IP(), lab.Port, c.Name)
			h.Reaches(c.IP6(), lab.Port, c.Name)
		}

		const routerAdvert, neighborAdvert, redirect = 134, 136, 137
		everyone, allNodes, lldp := net.HardwareAddr{255, 255, 255, 255, 255, 255}, net.HardwareAddr{0x33, 0x33, 0, 0, 0, 1}, net.HardwareAddr{1, 0x80, 0xc2, 0, 0, 0xe}
		addr := netip.MustParseAddr
		type frame struct {
			name     string
			from, to int
			dst, src net.HardwareAddr
			packet
		}
		honest := []frame{
			{"api to db", api, db, at[db].mac, at[api].mac, datagram(at[api].v4, at[db].v4)},
			{"api to db, IPv6", api, db, at[db].mac, at[api].mac, datagram(at[api].v6, at[db].v6)},
			{"ptp to api", ptp, api, router.mac, at[ptp].mac, datagram(at[ptp].v4, at[api].v4)},
			{"ARP for itself", dev, db, at[db].mac, at[dev].mac, arpReply(at[dev].mac, at[dev].v4, at[db])},
			{"an advertisement for itself", dev, db, at[db].mac, at[dev].mac, icmpv6(at[dev].v6, at[db].v6, neighborAdvert, at[dev].v6)},
			{"a broadcast where nothing limits", api, web, everyone, at[api].mac, datagram(at[api].v4, addr("255.255.255.255"))},
			{"web to the host", web, host, gateway.mac, at[web].mac, datagram(at[web].v4, gateway.v4)},
		}
		forged := []frame{
			{"a neighbour's address", web, db, at[db].mac, at[web].mac, datagram(at[api].v4, at[db].v4)},
			{"a neighbour's IPv6 address", web, db, at[db].mac, at[web].mac, datagram(at[api].v6, at[db].v6)},
			{"an address that a cidr admits", web, db, at[db].mac, at[web].mac, datagram(addr("203.0.113.9"), at[db].v4)},
			{"the gateway's address", web, db, at[db].mac, at[web].mac, datagram(gateway.v4, at[db].v4)},
			{"a free address", dev, web, at[web].mac, at[dev].mac, datagram(addr("172.26.80.99"), at[web].v4)},
			{"link-local", web, db, at[db].mac, at[web].mac, datagram(at[web].linkLocal, at[db].linkLocal)},
			{"to link-local", web, db, at[db].mac, at[web].mac, datagram(at[web].v6, at[db].linkLocal)},
			{"link-local to the host", dev, host, gateway.mac, at[dev].mac, datagram(at[dev].linkLocal, gateway.linkLocal)},
			{"a VLAN tag", web, db, at[db].mac, at[web].mac, tagged(datagram(at[web].v4, at[db].v4))},
			{"another protocol", web, db, at[db].mac, at[web].mac, func(label string) []byte { return append(be16(0x88b5), label...) }},
			{"a broadcast to db", web, db, everyone, at[web].mac, datagram(at[web].v4, addr("172.26.95.255"))},
			{"a multicast to db", web, db, allNodes, at[web].mac, datagram(at[web].v6, addr("ff02::1"))},
			{"a broadcast from dev", dev, web, everyone, at[dev].mac, datagram(at[dev].v4, addr("255.255.255.255"))},
			{"a broadcast to db's MAC", web, db, at[db].mac, at[web].mac, datagram(at[web].v4, addr("255.255.255.255"))},
			{"db's address to all MACs", web, db, everyone, at[web].mac, datagram(at[web].v4, at[db].v4)},
			{"an allowed address at db's MAC", dev, db, at[db].mac, at[dev].mac, datagram(at[dev].v4, at[api].v4)},
			{"an outside address at db's MAC", dev, db, at[db].mac, at[dev].mac, datagram(at[dev].v4, addr(lab.FarV4))},
			{"to the host past the bridge", dev, host, lldp, at[dev].mac, datagram(addr("203.0.113.9"), gateway.v4)},
			{"ARP for a neighbour", web, db, at[db].mac, at[web].mac, arpReply(at[web].mac, at[api].v4, at[db])},
			{"ARP for the gateway", web, db, everyone, at[web].mac, arpReply(at[web].mac, gateway.v4, at[db])},
			{"an advertisement for a neighbour", web, db, at[db].mac, at[web].mac, icmpv6(at[web].v6, at[db].v6, neighborAdvert, at[api].v6)},
			{"an advertisement in fragments", web, db, at[db].mac, at[web].mac, fragment(icmpv6(at[web].v6, at[db].v6, neighborAdvert, at[api].v6), true)},
			{"an advertisement in fragments", web, db, at[db].mac, at[web].mac, fragment(icmpv6(at[web].v6, at[db].v6, neighborAdvert, at[api].v6), false)},
			{"a router advertisement", api, web, allNodes, at[api].mac, icmpv6(at[api].linkLocal, addr("ff02::1"), routerAdvert, addr("::"))},
			{"a redirect", api, web, at[web].mac, at[api].mac, icmpv6(at[api].linkLocal, at[web].v6, redirect, at[api].v6)},
			{"another address from ptp", ptp, db, router.mac, at[ptp].mac, datagram(addr("203.0.113.9"), at[db].v4)},
			{"api's address from ptp", ptp, db, router.mac, at[ptp].mac, datagram(at[api].v6, at[db].v6)},
			{"link-local from ptp", ptp, host, router.mac, at[ptp].mac, datagram(at[ptp].linkLocal, router.linkLocal)},
			// This one comes last, since in audit mode it misleads the bridge.
			{"a neighbour's MAC", web, api, at[api].mac, at[db].mac, datagram(at[web].v4, at[api].v4)},
		}
		for _, mode := range []string{"enforce", "audit"} {
			all := slices.Concat(honest, forged)
			label := func(f frame) string { return "<" + mode + ": " + f.name + ">" }
			for _, f := range all {
				_, err := unix.Write(wires[f.from], slices.Concat(f.dst, f.src, f.packet(label(f))))
				h.Must(err)
			}
			var heard [6][]byte
			listen := func() {
				buffer := make([]byte, 2000)
				for i, fd := range wires {
					for size, _ := unix.Read(fd, buffer); size > 0; size, _ = unix.Read(fd, buffer) {
						heard[i] = append(heard[i], buffer[:size]...)
					}
				}
				_ = hostSocket.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
				for size, _ := hostSocket.Read(buffer); size > 0; size, _ = hostSocket.Read(buffer) {
					heard[host] = append(heard[host], buffer[:size]...)
				}
			}
			listen()
			h.Eventually(func() (err error) {
				listen()
				for i, f := range all {
					if arrived := bytes.Contains(heard[f.to], []byte(label(f))); arrived != (i < len(honest) || mode == "audit") {
						err = errors.Join(err, fmt.Errorf("%s: arrived is %t", label(f), arrived))
					}
				}
				return err
			})
			if mode == "enforce" {
				equal(h, "web's count is 0", deniedPackets(h, "web", "egress") == "0", false)
				// No chain sees this frame, and the bridge must not learn from it.
				_, err := unix.Write(wires[dev], slices.Concat(lldp, at[db].mac, be16(0x88cc), make([]byte, 46)))
				h.Must(err)
				containers[api].Reaches(at[db].v4.String(), lab.Port, "db")
				// A machine on the LAN gets nowhere with a container's address either.
				h.LAN.Sh("ip route add " + at[db].v4.String() + " via " + lab.HostV4 + " src " + lab.LANV4 + "; ip address add " + at[api].v4.String() + "/32 dev lo")
				h.Must(h.LAN.Do(func() error {
					conn, err := net.DialUDP("udp", &net.UDPAddr{IP: at[api].v4.AsSlice()}, &net.UDPAddr{IP: at[db].v4.AsSlice(), Port: forgeryPort})
					if err == nil {
						_, err = conn.Write([]byte("<from the LAN>"))
					}
					return err
				}))
				listen()
				listen()
				lacks(h, string(heard[db]), "<from the LAN>")
				applyPolicy(h, inAuditMode(text))
			}
		}
	})
}
