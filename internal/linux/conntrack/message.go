package conntrack

import (
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// collect appends the flow in a ctnetlink message if it is in scope. It
// allocates nothing for the others, of which there may be hundreds of thousands.
func (s Filter) collect(flows []Flow, message []byte) []Flow {
	if len(message) < nl.SizeofNfgenmsg {
		return flows
	}
	var flow Flow
	var original, zone []byte
	for kind, attr := range attributes(message[nl.SizeofNfgenmsg:]) {
		wanted, protocol := true, uint8(unix.IPPROTO_UDP)
		switch kind {
		case nl.CTA_TUPLE_ORIG:
			original = attr
			flow.Original, protocol = parseTuple(attr)
			wanted = s.covers(flow.Original.Src.Addr(), flow.Original.Dst.Port())
		case nl.CTA_TUPLE_REPLY:
			flow.Reply, protocol = parseTuple(attr)
		case nl.CTA_ZONE:
			zone = attr
		}
		if !wanted || protocol != unix.IPPROTO_UDP {
			return flows
		}
	}
	// A request to delete that has no tuple would flush the whole table.
	if original == nil {
		return flows
	}
	flow.key = slices.Concat(message[:nl.SizeofNfgenmsg], original, zone)
	return append(flows, flow)
}

// keyOf returns the key of a UDP flow of the default zone.
func keyOf(original Tuple) []byte {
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

func parseTuple(attr []byte) (t Tuple, protocol uint8) {
	var src, dst netip.Addr
	var srcPort, dstPort uint16
	for part, nested := range attributes(payload(attr)) {
		for kind, field := range attributes(payload(nested)) {
			value := payload(field)
			switch ip, proto := part == nl.CTA_TUPLE_IP, part == nl.CTA_TUPLE_PROTO; {
			case ip && (kind == nl.CTA_IP_V4_SRC || kind == nl.CTA_IP_V6_SRC):
				src, _ = netip.AddrFromSlice(value)
			case ip && (kind == nl.CTA_IP_V4_DST || kind == nl.CTA_IP_V6_DST):
				dst, _ = netip.AddrFromSlice(value)
			case proto && kind == nl.CTA_PROTO_NUM && len(value) == 1:
				protocol = value[0]
			case proto && kind == nl.CTA_PROTO_SRC_PORT && len(value) == 2:
				srcPort = binary.BigEndian.Uint16(value)
			case proto && kind == nl.CTA_PROTO_DST_PORT && len(value) == 2:
				dstPort = binary.BigEndian.Uint16(value)
			}
		}
	}
	return Tuple{netip.AddrPortFrom(src, srcPort), netip.AddrPortFrom(dst, dstPort)}, protocol
}

// attributes yields each netlink attribute's type and its bytes, with header
// and padding.
func attributes(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.NLA_HDRLEN {
			length := int(binary.NativeEndian.Uint16(data))
			if length < unix.NLA_HDRLEN || length > len(data) {
				return
			}
			padded := min((length+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1), len(data))
			if !yield(binary.NativeEndian.Uint16(data[2:])&nl.NLA_TYPE_MASK, data[:padded]) {
				return
			}
			data = data[padded:]
		}
	}
}

func payload(attr []byte) []byte { return attr[unix.NLA_HDRLEN:binary.NativeEndian.Uint16(attr)] }
