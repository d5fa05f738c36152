package policytables

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strconv"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// exprs is a rule, or a condition or action within one.
type exprs = []expr.Any

// field is something that can be read from a packet.
type field struct {
	kind nft.SetDatatype
	load func(register uint32) expr.Any
}

func meta(kind nft.SetDatatype, key expr.MetaKey) field {
	return field{kind, func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} }}
}

func payload(kind nft.SetDatatype, base expr.PayloadBase, offset uint32) field {
	return field{kind, func(register uint32) expr.Any {
		return &expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: kind.Bytes}
	}}
}

func inLink() field   { return meta(nft.TypeIFName, expr.MetaKeyIIFNAME) }
func outLink() field  { return meta(nft.TypeIFName, expr.MetaKeyOIFNAME) }
func protocol() field { return meta(nft.TypeInetProto, expr.MetaKeyL4PROTO) }
func priority() field { return meta(nft.TypeClassID, expr.MetaKeyPRIORITY) }
func dstMAC() field   { return payload(nft.TypeEtherAddr, expr.PayloadBaseLLHeader, 0) }
func srcMAC() field   { return payload(nft.TypeEtherAddr, expr.PayloadBaseLLHeader, 6) }
func dstPort() field  { return payload(nft.TypeInetService, expr.PayloadBaseTransportHeader, 2) }

// arpSender is the address that an ARP packet claims.
func arpSender() field { return payload(nft.TypeIPAddr, expr.PayloadBaseNetworkHeader, 14) }

// advertised is the address that a neighbour advertisement claims, from a byte of it on.
func advertised(kind nft.SetDatatype, from int) field {
	return payload(kind, expr.PayloadBaseTransportHeader, 8+uint32(from))
}

// setPriority stores register 1 in the packet's priority, where a lookup can use it.
func setPriority() expr.Any {
	return &expr.Meta{Key: expr.MetaKeyPRIORITY, Register: 1, SourceRegister: true}
}

func clearPriority() exprs {
	return exprs{&expr.Immediate{Register: 1, Data: native(0)}, setPriority()}
}

func (f field) compare(op expr.CmpOp, value []byte) exprs {
	return exprs{f.load(1), &expr.Cmp{Op: op, Register: 1, Data: value}}
}

func (f field) is(value ...byte) exprs    { return f.compare(expr.CmpOpEq, value) }
func (f field) isNot(value ...byte) exprs { return f.compare(expr.CmpOpNeq, value) }

func (f field) between(first, last []byte) exprs {
	if slices.Equal(first, last) {
		return f.is(first...)
	}
	return exprs{f.load(1), &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last}}
}

func (f field) within(r netipx.IPRange) exprs { return f.between(r.From().AsSlice(), r.To().AsSlice()) }

func (f field) hasAny(bits []byte) exprs {
	none := make([]byte, len(bits))
	return exprs{
		f.load(1), &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: none},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: none},
	}
}

// isVeth goes by the name that the stock plugins and the builtin driver give.
func (f field) isVeth() exprs {
	start, _ := model.PTPLinks.Prefix()
	return f.is([]byte(start)...)
}

// concatenate loads the fields into consecutive registers, from register 1 on.
func concatenate(fields ...field) (loads exprs) {
	register := uint32(unix.NFT_REG32_00)
	for _, f := range fields {
		loads, register = append(loads, f.load(register)), register+(f.kind.Bytes+3)/4
	}
	return loads
}

func in(set string, fields ...field) exprs {
	return append(concatenate(fields...), &expr.Lookup{SourceRegister: 1, SetName: set})
}

func notIn(set string, fields ...field) exprs {
	return append(concatenate(fields...), &expr.Lookup{SourceRegister: 1, SetName: set, Invert: true})
}

// key is an element's side of concatenate.
func key(parts ...[]byte) string {
	if len(parts) == 1 {
		return string(parts[0])
	}
	var joined []byte
	for _, part := range parts {
		joined = append(append(joined, part...), make([]byte, -len(part)&3)...)
	}
	return string(joined)
}

func linkName(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

// linkLocal returns the address that Linux derives from a MAC.
func linkLocal(mac net.HardwareAddr) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}

func native(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
func big16(v uint16) []byte  { return binary.BigEndian.AppendUint16(nil, v) }

// family is an IP version.
type family model.Family

func families() [2]family { return [2]family{family(model.IPv4), family(model.IPv6)} }

func familyOf(addr netip.Addr) family { return family(model.FamilyOf(addr)) }

func pick[T any](f family, v4, v6 T) T {
	if f == family(model.IPv4) {
		return v4
	}
	return v6
}

// set returns the name of the family's own set.
func (f family) set(name string) string { return name + "_v" + strconv.Itoa(int(f)) }

func (f family) addrType() nft.SetDatatype { return pick(f, nft.TypeIPAddr, nft.TypeIP6Addr) }

func (f family) src() field {
	return payload(f.addrType(), expr.PayloadBaseNetworkHeader, pick[uint32](f, 12, 8))
}

func (f family) dst() field {
	return payload(f.addrType(), expr.PayloadBaseNetworkHeader, pick[uint32](f, 16, 24))
}

// packet and frame match the family in an inet and in a bridge table.
func (f family) packet() exprs {
	return meta(nft.TypeNFProto, expr.MetaKeyNFPROTO).is(pick[byte](f, unix.NFPROTO_IPV4, unix.NFPROTO_IPV6))
}
func (f family) frame() exprs { return etherType(pick[uint16](f, unix.ETH_P_IP, unix.ETH_P_IPV6)) }

// etherType reads the frame as it was sent, so one with a VLAN tag has that type.
func etherType(kind uint16) exprs {
	return payload(nft.TypeEtherType, expr.PayloadBaseLLHeader, 12).is(big16(kind)...)
}

// The types of ICMPv6 that a link needs, and those that only a router may send.
const (
	listenerQuery   = 130
	listenerReport  = 131
	listenerDone    = 132
	routerSolicit   = 133
	routerAdvert    = 134
	neighborSolicit = 135
	neighborAdvert  = 136
	redirect        = 137
	listenerReport2 = 143
)

func icmpv6(first, last byte) exprs {
	kind := payload(nft.TypeICMP6Type, expr.PayloadBaseTransportHeader, 0)
	return slices.Concat(protocol().is(unix.IPPROTO_ICMPV6), kind.between([]byte{first}, []byte{last}))
}

func verdict(kind expr.VerdictKind, chain string) exprs {
	return exprs{&expr.Verdict{Kind: kind, Chain: chain}}
}

func accept() exprs             { return verdict(expr.VerdictAccept, "") }
func back() exprs               { return verdict(expr.VerdictReturn, "") }
func jump(chain string) exprs   { return verdict(expr.VerdictJump, chain) }
func goOnTo(chain string) exprs { return verdict(expr.VerdictGoto, chain) }
