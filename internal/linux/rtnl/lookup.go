package rtnl

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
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
	header := &nl.RtMsg{RtMsg: unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(q.Dst.BitLen()), Src_len: uint8(q.Src.BitLen())}}
	if q.Dst.Is4() {
		header.Family, header.Flags = unix.AF_INET, unix.RTM_F_LOOKUP_TABLE // IPv6 always names the table
	}
	parts := []nl.NetlinkRequestData{header, nl.NewRtAttr(unix.RTA_DST, q.Dst.AsSlice()), nl.NewRtAttr(unix.RTA_MARK, nl.Uint32Attr(q.Mark))}
	if q.Src.IsValid() {
		parts = append(parts, nl.NewRtAttr(unix.RTA_SRC, q.Src.AsSlice()))
	}
	if q.In != 0 {
		parts = append(parts, nl.NewRtAttr(unix.RTA_IIF, nl.Uint32Attr(uint32(q.In))))
	}
	if q.Protocol == unix.IPPROTO_TCP || q.Protocol == unix.IPPROTO_UDP { // the kernel takes no other with ports
		parts = append(parts, nl.NewRtAttr(unix.RTA_IP_PROTO, []byte{q.Protocol}),
			nl.NewRtAttr(unix.RTA_SPORT, binary.BigEndian.AppendUint16(nil, q.SrcPort)),
			nl.NewRtAttr(unix.RTA_DPORT, binary.BigEndian.AppendUint16(nil, q.DstPort)))
	}
	replies, err := request(unix.RTM_GETROUTE, 0, parts...)
	if err != nil {
		return Way{}, err
	}
	if len(replies) == 0 {
		return Way{}, unix.ENETUNREACH
	}
	msg := nl.DeserializeRtMsg(replies[0])
	attrs, err := nl.ParseRouteAttrAsMap(replies[0][msg.Len():])
	number := func(kind uint16) int {
		if value := attrs[kind].Value; len(value) == 4 {
			return int(binary.NativeEndian.Uint32(value))
		}
		return 0
	}
	if err == nil && msg.Type != unix.RTN_UNICAST && msg.Type != unix.RTN_LOCAL {
		err = unix.ENETUNREACH
	}
	return Way{Link: number(unix.RTA_OIF), Local: msg.Type == unix.RTN_LOCAL, Table: number(unix.RTA_TABLE)}, err
}
