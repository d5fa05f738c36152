package rtnl

import (
	"cmp"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// Query describes a packet whose route is wanted. Only Dst is required.
type Query struct {
	Src, Dst netip.Addr
	// In is the link that the packet arrives on, or 0 for one of the host's own.
	In int
	// Out, if not 0, is the link that the sender is bound to. IPv6 heeds it only without Src.
	Out  int
	Mark uint32
	// The ports count only with a Protocol.
	Protocol         uint8
	SrcPort, DstPort uint16
}

// Way is where the kernel sends a packet.
type Way struct {
	// Link is the index of the link that it leaves on.
	Link  int
	Local bool
	Table int
	// Src is the source that the kernel picks if the query has none. Gateway is not valid for a neighbour.
	Src, Gateway netip.Addr
}

// Lookup asks the kernel for a packet's route, policy rules included, as `ip route get`
// does. Nothing is sent. If the kernel would drop the packet, the error is its reason.
func Lookup(q Query) (Way, error) {
	header, attrs, err := q.ask(0)
	if header == nil {
		return Way{}, err
	}
	return Way{
		Link:    attrs.Int(unix.RTA_OIF, 0),
		Local:   header.Type == unix.RTN_LOCAL,
		Table:   int(attrs.Uint32(unix.RTA_TABLE)),
		Src:     attrs.Addr(unix.RTA_PREFSRC),
		Gateway: attrs.Addr(unix.RTA_GATEWAY),
	}, err
}

// ask returns the kernel's answer. For a route that delivers nothing, it returns an error as well.
func (q Query) ask(flags uint32) (*nl.RtMsg, nlsock.Attrs, error) {
	replies, err := Request(unix.RTM_GETROUTE, 0, q.parts(flags)...)
	if len(replies) == 0 {
		return nil, nil, cmp.Or[error](err, unix.ENETUNREACH)
	}
	header := nl.DeserializeRtMsg(replies[0])
	if header.Type != unix.RTN_UNICAST && header.Type != unix.RTN_LOCAL {
		err = unix.ENETUNREACH
	}
	return header, nlsock.AttrsOf(replies[0], header.Len()), err
}

// parts encodes the query. The netlink library cannot put a protocol or ports into one.
func (q Query) parts(flags uint32) []nlsock.Part {
	header := &nl.RtMsg{RtMsg: unix.RtMsg{Family: uint8(family(q.Dst)), Dst_len: uint8(q.Dst.BitLen()), Src_len: uint8(q.Src.BitLen())}}
	header.Flags = flags
	if q.Dst.Is4() {
		header.Flags |= unix.RTM_F_LOOKUP_TABLE // IPv6 always names the table
	}
	parts := []nlsock.Part{header, addrAttr(unix.RTA_DST, q.Dst), numberAttr(unix.RTA_MARK, int(q.Mark))}
	if q.Src.IsValid() {
		parts = append(parts, addrAttr(unix.RTA_SRC, q.Src))
	}
	if q.In != 0 {
		parts = append(parts, numberAttr(unix.RTA_IIF, q.In))
	}
	if q.Out != 0 {
		parts = append(parts, numberAttr(unix.RTA_OIF, q.Out))
	}
	if q.Protocol == unix.IPPROTO_TCP || q.Protocol == unix.IPPROTO_UDP { // the kernel takes no other with ports
		parts = append(parts, nl.NewRtAttr(unix.RTA_IP_PROTO, []byte{q.Protocol}),
			nl.NewRtAttr(unix.RTA_SPORT, nl.BEUint16Attr(q.SrcPort)),
			nl.NewRtAttr(unix.RTA_DPORT, nl.BEUint16Attr(q.DstPort)))
	}
	return parts
}
