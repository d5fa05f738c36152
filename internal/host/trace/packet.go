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
	// FromHost means that the host itself has sent it, so it has come in on no link.
	FromHost bool
	// Untracked means that it belongs to no connection.
	Untracked      bool
	Mark, ConnMark Mark
	// MarkedBy names the chain that last changed Mark.
	MarkedBy string
	// ClearedBy names the chain that last cleared the mark which the port mappings had set.
	ClearedBy string

	// hostPort is the port that the client asked for, once that has been translated.
	hostPort uint16
	// portMark is the mark that the port mappings have set.
	portMark uint32
	reply    bool
}

// MapTo returns the packet as the port mappings leave it: on its way to a container, and
// with mark added to its own.
func (p Packet) MapTo(container netip.AddrPort, mark uint32) Packet {
	p.hostPort, p.portMark = p.Port, mark
	p.Dst = container.Addr()
	p.Port = container.Port()
	p.Mapped, p.ToHost = true, false
	p.remark(p.Mark.with(mark, Mark{Value: mark}, mark), p.ConnMark, true, "the port mappings")
	return p
}

// LostPortMark reports whether the mark that the port mappings had set is certain to be gone.
func (p Packet) LostPortMark() bool {
	return p.portMark != 0 && (p.Mark.Value|p.Mark.Unknown)&p.portMark == 0
}

// Reply returns the answer to a packet that has left, as it arrives.
func (p Packet) Reply() Packet {
	return Packet{
		IPv6: p.IPv6, In: p.Out, Src: p.Dst, Dst: p.Src, Protocol: p.Protocol, Mapped: p.Mapped, ToHost: p.FromHost,
		ConnMark: p.ConnMark, hostPort: p.hostPort, reply: true,
	}
}

// wasMasqueraded reports whether p is a mapped port's reply to a loopback address. Its request cannot have left the host otherwise.
func (p Packet) wasMasqueraded() bool { return p.reply && p.Mapped && p.Dst.IsLoopback() }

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
