// Package trace works out what the host's firewall rules would do with a packet,
// without sending one.
package trace

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/pkg/portmap"
)

// Packet is the first of a connection, or the reply to it. A link, address or port
// that is zero is unknown, and a rule that looks at it may or may not match.
type Packet struct {
	IPv6     bool
	In, Out  string
	Src, Dst netip.Addr
	// Protocol is empty for an ICMP echo request.
	Protocol portmap.Protocol
	Port     uint16
	// Mapped means that its destination has been translated.
	Mapped bool
	// ToHost means that its destination is one of the host's addresses.
	ToHost bool
	// Untracked means that it belongs to no connection.
	Untracked      bool
	Mark, ConnMark Mark
	// MarkedBy names the chain that last changed Mark.
	MarkedBy string

	reply bool
}

// Reply returns the answer to a packet that has left, as it arrives.
func (p Packet) Reply() Packet {
	return Packet{IPv6: p.IPv6, In: p.Out, Src: p.Dst, Dst: p.Src, Protocol: p.Protocol, Mapped: p.Mapped, ConnMark: p.ConnMark, reply: true}
}

// protocol returns the number of the packet's protocol, and its names in iptables.
func (p Packet) protocol() (number byte, names []string) {
	switch {
	case p.Protocol != "":
		return p.Protocol.Number(), []string{string(p.Protocol)}
	case p.IPv6:
		return unix.IPPROTO_ICMPV6, []string{"ipv6-icmp", "icmpv6"}
	}
	return unix.IPPROTO_ICMP, []string{"icmp"}
}

// echoType returns the ICMP type of an echo request.
func (p Packet) echoType() byte {
	if p.IPv6 {
		return 128
	}
	return 8
}
