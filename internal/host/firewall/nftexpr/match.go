// Package nftexpr puts nftables rules and tables together from small parts.
package nftexpr

import (
	"encoding/binary"
	"net/netip"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Exprs is a rule, or a condition or action within one.
type Exprs = []expr.Any

// Field is something that can be read from a packet.
type Field struct {
	Kind nft.SetDatatype
	Load func(register uint32) expr.Any
}

// Meta is something that the kernel knows about a packet.
func Meta(kind nft.SetDatatype, key expr.MetaKey) Field {
	return Field{kind, func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} }}
}

// Payload is a part of a header.
func Payload(kind nft.SetDatatype, base expr.PayloadBase, offset uint32) Field {
	return Field{kind, func(register uint32) expr.Any {
		return &expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: kind.Bytes}
	}}
}

// Conn is a property of the packet's tracked connection.
func Conn(key expr.CtKey) Field {
	return Field{nft.TypeMark, func(register uint32) expr.Any { return &expr.Ct{Key: key, Register: register} }}
}

// InLink is the name of the link that the packet has come in on.
func InLink() Field { return Meta(nft.TypeIFName, expr.MetaKeyIIFNAME) }

// OutLink is the name of the link that it leaves on.
func OutLink() Field { return Meta(nft.TypeIFName, expr.MetaKeyOIFNAME) }

// From linux/netfilter/nf_tables.h, since Linux 5.1.
const metaInKind, metaOutKind expr.MetaKey = 26, 27

// InKind is the kind of InLink, such as "bridge". A network card has none, and ends the rule.
func InKind() Field { return Meta(nft.TypeIFName, metaInKind) }

// OutKind is the same for OutLink.
func OutKind() Field { return Meta(nft.TypeIFName, metaOutKind) }

// Protocol is the transport protocol's number.
func Protocol() Field { return Meta(nft.TypeInetProto, expr.MetaKeyL4PROTO) }

// DstPort is the destination port of TCP, UDP or SCTP.
func DstPort() Field { return Payload(nft.TypeInetService, expr.PayloadBaseTransportHeader, 2) }

// Established matches a packet of a connection that has been answered, or an ICMP error about one.
func Established() Exprs {
	return Conn(expr.CtKeySTATE).HasAny(Native(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED))
}

// Is matches if the field starts with value.
func (f Field) Is(value ...byte) Exprs {
	return Exprs{f.Load(1), &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

// IsNot is the opposite of Is.
func (f Field) IsNot(value ...byte) Exprs {
	return Exprs{f.Load(1), &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: value}}
}

// Between includes both ends.
func (f Field) Between(first, last []byte) Exprs {
	if slices.Equal(first, last) {
		return f.Is(first...)
	}
	return Exprs{f.Load(1), &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last}}
}

// Within is Between for an address.
func (f Field) Within(r netipx.IPRange) Exprs { return f.Between(r.From().AsSlice(), r.To().AsSlice()) }

// Inside matches an address of the prefix.
func (f Field) Inside(p netip.Prefix) Exprs { return f.Within(netipx.RangeOfPrefix(p)) }

// Outside matches any other.
func (f Field) Outside(p netip.Prefix) Exprs {
	return Exprs{f.Load(1), &expr.Range{Op: expr.CmpOpNeq, Register: 1, FromData: p.Addr().AsSlice(), ToData: netipx.PrefixLastIP(p).AsSlice()}}
}

// HasAny matches if one of the bits is set.
func (f Field) HasAny(bits []byte) Exprs { return f.masked(bits, expr.CmpOpNeq) }

// HasNone is the opposite of HasAny.
func (f Field) HasNone(bits []byte) Exprs { return f.masked(bits, expr.CmpOpEq) }

func (f Field) masked(bits []byte, toZero expr.CmpOp) Exprs {
	none := make([]byte, len(bits))
	return Exprs{
		f.Load(1), &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: none},
		&expr.Cmp{Op: toZero, Register: 1, Data: none},
	}
}

// Concatenate loads the fields into consecutive registers, from register 1 on.
func Concatenate(fields ...Field) (loads Exprs) {
	register := uint32(unix.NFT_REG32_00)
	for _, f := range fields {
		loads, register = append(loads, f.Load(register)), register+(f.Kind.Bytes+3)/4
	}
	return loads
}

// In matches if the set has an element of these fields.
func In(set string, fields ...Field) Exprs {
	return append(Concatenate(fields...), &expr.Lookup{SourceRegister: 1, SetName: set})
}

// NotIn is the opposite of In.
func NotIn(set string, fields ...Field) Exprs {
	return append(Concatenate(fields...), &expr.Lookup{SourceRegister: 1, SetName: set, Invert: true})
}

// Key is an element's side of Concatenate.
func Key(parts ...[]byte) string {
	if len(parts) == 1 {
		return string(parts[0])
	}
	var joined []byte
	for _, part := range parts {
		joined = append(append(joined, part...), make([]byte, -len(part)&3)...)
	}
	return string(joined)
}

// LinkName encodes the whole name of a link.
func LinkName(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

// Native encodes a number of the kernel's own, such as a mark.
func Native(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }

// Big16 encodes a number of a header, such as a port.
func Big16(v uint16) []byte { return binary.BigEndian.AppendUint16(nil, v) }

func verdict(kind expr.VerdictKind, chain string) Exprs {
	return Exprs{&expr.Verdict{Kind: kind, Chain: chain}}
}

// Accept ends the base chain. Other chains on the hook may still drop the packet.
func Accept() Exprs { return verdict(expr.VerdictAccept, "") }

// Drop is final.
func Drop() Exprs { return verdict(expr.VerdictDrop, "") }

// Return goes back to the last Jump.
func Return() Exprs { return verdict(expr.VerdictReturn, "") }

// Jump comes back unless the chain decides.
func Jump(chain string) Exprs { return verdict(expr.VerdictJump, chain) }

// GoTo does not come back.
func GoTo(chain string) Exprs { return verdict(expr.VerdictGoto, chain) }
