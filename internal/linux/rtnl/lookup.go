package rtnl

import (
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// Query describes a packet whose route is wanted. Only Dst is required.
type Query struct {
	Src, Dst netip.Addr
	// In is the link that the packet arrives on, or 0 for one of the host's own.
	In   int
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
}

// Lookup asks the kernel for a packet's route, policy rules included, as `ip route get`
// does. Nothing is sent. If the kernel would drop the packet, the error is its reason.
func Lookup(q Query) (Way, error) {
	replies, err := Request(unix.RTM_GETROUTE, 0, q.parts()...)
	if err != nil {
		return Way{}, err
	}
	if len(replies) == 0 {
		return Way{}, unix.ENETUNREACH
	}
	header := nl.DeserializeRtMsg(replies[0])
	attrs := nlsock.AttrsOf(replies[0], header.Len())
	way := Way{Link: attrs.Int(unix.RTA_OIF, 0), Local: header.Type == unix.RTN_LOCAL, Table: int(attrs.Uint32(unix.RTA_TABLE))}
	if header.Type != unix.RTN_UNICAST && !way.Local {
		return way, unix.ENETUNREACH
	}
	return way, nil
}

// parts encodes the query. The netlink library cannot put a protocol or ports into one.
func (q Query) parts() []nlsock.Part {
	header := &nl.RtMsg{RtMsg: unix.RtMsg{Family: uint8(family(q.Dst)), Dst_len: uint8(q.Dst.BitLen()), Src_len: uint8(q.Src.BitLen())}}
	if q.Dst.Is4() {
		header.Flags = unix.RTM_F_LOOKUP_TABLE // IPv6 always names the table
	}
	parts := []nlsock.Part{header, addrAttr(unix.RTA_DST, q.Dst), numberAttr(unix.RTA_MARK, int(q.Mark))}
	if q.Src.IsValid() {
		parts = append(parts, addrAttr(unix.RTA_SRC, q.Src))
	}
	if q.In != 0 {
		parts = append(parts, numberAttr(unix.RTA_IIF, q.In))
	}
	if q.Protocol == unix.IPPROTO_TCP || q.Protocol == unix.IPPROTO_UDP { // the kernel takes no other with ports
		parts = append(parts, nl.NewRtAttr(unix.RTA_IP_PROTO, []byte{q.Protocol}),
			nl.NewRtAttr(unix.RTA_SPORT, nl.BEUint16Attr(q.SrcPort)),
			nl.NewRtAttr(unix.RTA_DPORT, nl.BEUint16Attr(q.DstPort)))
	}
	return parts
}
