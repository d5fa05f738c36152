package conntrack

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// collect appends the connection in a ctnetlink message if selects is true for it. It
// allocates nothing for the others, of which there may be hundreds of thousands.
func collect(found []Connection, message []byte, selects func(Connection) bool) []Connection {
	attrs := nlsock.AttrsOf(message, nl.SizeofNfgenmsg)
	original := attrs.Nested(nl.CTA_TUPLE_ORIG)
	// A request to delete that has no tuple would flush the whole table.
	if len(original) == 0 {
		return found
	}
	var c Connection
	c.Original, c.Protocol = parseTuple(original)
	c.Reply, _ = parseTuple(attrs.Nested(nl.CTA_TUPLE_REPLY))
	const attrMaster = 14 // CTA_TUPLE_MASTER
	if master := attrs.Nested(attrMaster); len(master) > 0 {
		c.Master.Tuple, c.Master.Protocol = parseTuple(master)
	}
	if status := attrs.Get(nl.CTA_STATUS); len(status) == 4 {
		const seenReply = 1 << 1 // IPS_SEEN_REPLY
		c.Replied = binary.BigEndian.Uint32(status)&seenReply != 0
	}
	if mark := attrs.Get(nl.CTA_MARK); len(mark) == 4 {
		c.Mark = binary.BigEndian.Uint32(mark)
	}
	copy(c.Labels[:], attrs.Get(nl.CTA_LABELS))
	if !selects(c) {
		return found
	}
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, original)
	c.key = slices.Concat(message[:nl.SizeofNfgenmsg], tuple.Serialize())
	if zone := attrs.Get(nl.CTA_ZONE); zone != nil {
		c.key = append(c.key, nl.NewRtAttr(nl.CTA_ZONE, zone).Serialize()...)
	}
	return append(found, c)
}

func parseTuple(tuple nlsock.Attrs) (t Tuple, protocol uint8) {
	ip := tuple.Nested(nl.CTA_TUPLE_IP)
	src := cmp.Or(ip.Addr(nl.CTA_IP_V4_SRC), ip.Addr(nl.CTA_IP_V6_SRC))
	dst := cmp.Or(ip.Addr(nl.CTA_IP_V4_DST), ip.Addr(nl.CTA_IP_V6_DST))
	proto := tuple.Nested(nl.CTA_TUPLE_PROTO)
	t.Src = netip.AddrPortFrom(src, parsePort(proto.Get(nl.CTA_PROTO_SRC_PORT)))
	t.Dst = netip.AddrPortFrom(dst, parsePort(proto.Get(nl.CTA_PROTO_DST_PORT)))
	return t, proto.Uint8(nl.CTA_PROTO_NUM)
}

// parsePort returns 0 for a protocol that has no ports.
func parsePort(value []byte) uint16 {
	if len(value) != 2 {
		return 0
	}
	return binary.BigEndian.Uint16(value)
}

// udpKey returns the key of a UDP flow in the default zone.
func udpKey(original Tuple) nlsock.Bytes {
	header := nl.Nfgenmsg{NfgenFamily: unix.AF_INET}
	if original.Src.Addr().Is6() {
		header.NfgenFamily = unix.AF_INET6
	}
	return slices.Concat(header.Serialize(), tupleAttr(nl.CTA_TUPLE_ORIG, unix.IPPROTO_UDP, original))
}

func tupleAttr(direction int, protocol uint8, t Tuple) []byte {
	src, dst := nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	if t.Src.Addr().Is6() {
		src, dst = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	attr := nl.NewRtAttr(unix.NLA_F_NESTED|direction, nil)
	ip := attr.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	ip.AddRtAttr(src, t.Src.Addr().AsSlice())
	ip.AddRtAttr(dst, t.Dst.Addr().AsSlice())
	proto := attr.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	proto.AddRtAttr(nl.CTA_PROTO_NUM, nl.Uint8Attr(protocol))
	proto.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(t.Src.Port()))
	proto.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(t.Dst.Port()))
	return attr.Serialize()
}
