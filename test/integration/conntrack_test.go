package integration

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/test/lab"
)

// In a crowded table, the kernel is asked to pick the connections.
func TestConnectionsAreFoundByEitherEnd(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.Sysctl("net/netfilter/nf_conntrack_udp_timeout", "600")
		h.Sh(`ip addr add fd00::1/128 dev lo; ip addr add fd00::2/128 dev lo
			nft 'table inet t { chain out { type nat hook output priority -100; ct state new ip daddr 127.0.0.9 dnat ip to 127.0.0.2; }; }'`)
		send := func(from, to string, flows int) {
			socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(from)})
			h.Must(err)
			defer socket.Close()
			for port := range uint16(flows) {
				_, err := socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr(to), 1+port))
				h.Must(err)
			}
		}
		send("127.0.0.2", "127.0.0.1", 1)
		send("127.0.0.1", "127.0.0.9", 1)
		send("127.0.0.2", "127.0.0.3", 1)
		send("fd00::1", "fd00::2", 1)
		send("fd00::1", "fd00::1", 1)

		addrs := []netip.Addr{netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3"), netip.MustParseAddr("fd00::2")}
		for _, others := range []int{1, 5000} {
			send("127.0.0.1", "127.0.0.1", others)
			found, err := conntrack.ListWithEnd(addrs)
			h.Must(err)
			var ends []string
			for _, c := range found {
				ends = append(ends, fmt.Sprint(c.Original.Src.Addr(), ">", c.Reply.Src.Addr()))
			}
			slices.Sort(ends)
			const want = "127.0.0.1>127.0.0.2 127.0.0.2>127.0.0.1 127.0.0.2>127.0.0.3 fd00::1>fd00::2"
			equal(h, fmt.Sprint("connections beside ", others, " others"), strings.Join(ends, " "), want)
		}
	})
}
