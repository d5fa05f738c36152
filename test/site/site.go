// Package site builds several machines on two LANs, inside a lab sandbox whose own host is
// their switches and their router.
//
//	192.0.2.0/24, 2001:db8:1::/64 ---- router ---- 198.51.100.0/24, 2001:db8:2::/64
package site

import (
	"fmt"
	"os"
	"strconv"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// LAN is one of the two, and the name of its switch on the router.
type LAN string

// The LANs.
const (
	East LAN = "east"
	West LAN = "west"
)

// Router is the number of the router's address on each LAN.
const Router = 254

// V4 returns an address on the LAN.
func (l LAN) V4(number int) string {
	return map[LAN]string{East: "192.0.2.", West: "198.51.100."}[l] + strconv.Itoa(number)
}

// V6 returns an address on the LAN.
func (l LAN) V6(number int) string {
	return fmt.Sprintf("%s%x", map[LAN]string{East: "2001:db8:1::", West: "2001:db8:2::"}[l], number)
}

// Site is the router, with no route to any container.
type Site struct{ *lab.Host }

// New makes the LANs.
func New(h *lab.Host) *Site {
	h.T.Helper()
	for i, lan := range []LAN{East, West} {
		h.Sh(fmt.Sprintf(`ip link add %[1]s address 02:00:00:00:0%[4]d:fe type bridge mcast_snooping 0
			echo 0 >/proc/sys/net/ipv6/conf/%[1]s/accept_dad
			ip addr add %[2]s/24 dev %[1]s
			ip addr add %[3]s/64 dev %[1]s nodad
			ip link set %[1]s up`, lan, lan.V4(Router), lan.V6(Router), i))
	}
	h.Sysctl("net/ipv4/ip_forward", "1")
	h.Sysctl("net/ipv6/conf/all/forwarding", "1")
	// The switches pass frames as real ones do, unseen by the router's firewall.
	h.Sh(`for key in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $key ] || echo 0 >$key; done`)
	return &Site{h}
}

// FilterICMP has the router neither send nor forward ICMP, apart from neighbour discovery,
// so that nothing tells a sender that its packets are too large.
func (s *Site) FilterICMP() {
	s.T.Helper()
	s.Sh(`nft -f - <<-END
		table inet no_icmp {
			chain postrouting {
				type filter hook postrouting priority 0
				icmpv6 type {nd-neighbor-solicit, nd-neighbor-advert} accept
				meta l4proto {icmp, ipv6-icmp} drop
			}
		}
		END`)
}

// Node is a machine whose eth0 is on one of the LANs.
type Node struct {
	*agent.Machine
	LAN    LAN
	Number int
	// ConfDir is where the node's programs find conflists: by default lab.ConfDir.
	ConfDir string

	h *lab.Host
	// installDir has the node's own copy of the programs and the stock plugins, after
	// InstallRelease. While it is empty, the node runs those of the checkout.
	installDir string
	// nomadConfig is the file that ConfigureNomad has written, if any.
	nomadConfig string
	// agent is the latest that was started.
	agent     *os.Process
	killAgent func()
}

// Node plugs a new machine in. Its name is also that of its port on the switch.
func (s *Site) Node(name string, lan LAN, number int) *Node {
	s.T.Helper()
	n := &Node{Machine: agent.NewMachine(s.Host, s.NewNetns(name)), LAN: lan, Number: number, h: s.Host}
	n.plugIn()
	return n
}

// NodeOn takes a machine that is on none of the LANs.
func NodeOn(h *lab.Host, m *agent.Machine) *Node { return &Node{Machine: m, h: h} }

// V4 returns the node's address.
func (n *Node) V4() string { return n.LAN.V4(n.Number) }

// V6 returns the node's address.
func (n *Node) V6() string { return n.LAN.V6(n.Number) }

func (n *Node) plugIn() {
	n.h.T.Helper()
	n.Sysctl("net/ipv6/conf/default/accept_dad", "0")
	n.h.Sh(fmt.Sprintf("ip link add name %[1]s up type veth peer name eth0 netns %[1]s", n.Name))
	n.Move(n.LAN, n.Number)
}

// Move gives the node new addresses, on either LAN.
func (n *Node) Move(lan LAN, number int) {
	n.h.T.Helper()
	n.LAN, n.Number = lan, number
	n.h.Sh(fmt.Sprintf("ip link set dev %s master %s", n.Name, lan))
	n.Netns.Sh(`ip addr flush dev eth0 scope global; ip -batch - <<-END
		link set eth0 up
		addr add ` + n.V4() + `/24 dev eth0
		addr add ` + n.V6() + `/64 dev eth0 nodad
		route replace default via ` + lan.V4(Router) + `
		route replace default via ` + lan.V6(Router) + `
		END`)
}

// Reboot cuts the power. The node comes back with its addresses, its MAC and its /var/lib,
// and runs nothing.
func (n *Node) Reboot() {
	n.h.T.Helper()
	mac := n.Sh("cat /sys/class/net/eth0/address")
	n.h.Sh("ip link del dev " + n.Name)
	n.PowerCycle()
	n.plugIn()
	n.Sh("ip link set eth0 address " + mac)
}
