package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Field is something that can be read from a packet.
type Field struct {
	Kind nftables.SetDatatype
	// Load puts the field into a register.
	Load func(register uint32) Exprs
}

// Meta is something that the kernel knows about a packet.
func Meta(kind nftables.SetDatatype, key expr.MetaKey) Field {
	return Field{kind, func(register uint32) Exprs { return Exprs{&expr.Meta{Key: key, Register: register}} }}
}

// Payload is a part of a header.
func Payload(kind nftables.SetDatatype, base expr.PayloadBase, offset uint32) Field {
	return Field{kind, func(register uint32) Exprs {
		return Exprs{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: kind.Bytes}}
	}}
}

// Tracked is a property of the packet's tracked connection, of at most four bytes. A key that has a
// direction, such as CtKeyDST, stands for the original one.
func Tracked(key expr.CtKey) Field {
	return Field{nftables.TypeMark, func(register uint32) Exprs { return Exprs{&expr.Ct{Key: key, Register: register}} }}
}

// InLink is the name of the link that the packet has come in on.
func InLink() Field { return Meta(nftables.TypeIFName, expr.MetaKeyIIFNAME) }

// OutLink is the name of the link that it leaves on.
func OutLink() Field { return Meta(nftables.TypeIFName, expr.MetaKeyOIFNAME) }

// These keys of linux/netfilter/nf_tables.h exist since Linux 5.1.
const metaInKind, metaOutKind expr.MetaKey = 26, 27

// InKind is the kind of InLink, such as "bridge". A network card has none, so no test of it matches.
func InKind() Field { return Meta(nftables.TypeIFName, metaInKind) }

// OutKind is the same for OutLink.
func OutKind() Field { return Meta(nftables.TypeIFName, metaOutKind) }

// Protocol is the transport protocol's number.
func Protocol() Field { return Meta(nftables.TypeInetProto, expr.MetaKeyL4PROTO) }

// SrcPort is the source port of TCP, UDP or SCTP.
func SrcPort() Field { return Payload(nftables.TypeInetService, expr.PayloadBaseTransportHeader, 0) }

// DstPort is the destination port of TCP, UDP or SCTP.
func DstPort() Field { return Payload(nftables.TypeInetService, expr.PayloadBaseTransportHeader, 2) }

// Mark is the packet's mark.
func Mark() Field { return Meta(nftables.TypeMark, expr.MetaKeyMARK) }

// SocketMark is the SO_MARK of the host's socket that would get the packet. The rule ends if there is none.
func SocketMark() Field {
	return Field{nftables.TypeMark, func(register uint32) Exprs { return Exprs{&expr.Socket{Key: expr.SocketKeyMark, Register: register}} }}
}

// Route is what the routing table says about the packet. lookup selects the question and the answer.
func Route(lookup expr.Fib) Field {
	return Field{nftables.TypeInteger, func(register uint32) Exprs {
		load := lookup
		load.Register = register
		return Exprs{&load}
	}}
}

// Constant is a field that has the same value for every packet.
func Constant(kind nftables.SetDatatype, value []byte) Field {
	return Field{kind, func(register uint32) Exprs { return Exprs{&expr.Immediate{Register: register, Data: value}} }}
}

// Random is a number below limit, which is drawn anew each time.
func Random(limit uint32) Field {
	return Field{nftables.TypeInteger, func(register uint32) Exprs {
		return Exprs{&expr.Numgen{Register: register, Type: unix.NFT_NG_RANDOM, Modulus: limit}}
	}}
}

// Masked is the field with only these bits.
func (f Field) Masked(bits []byte) Field { return f.bitwise(bits, make([]byte, len(bits))) }

func (f Field) bitwise(mask, xor []byte) Field {
	return Field{f.Kind, func(register uint32) Exprs {
		change := &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask, Xor: xor}
		return append(f.Load(register), change)
	}}
}

// Through is the value that a map has for the field. The rule ends if the map has none.
func (f Field) Through(name string, value nftables.SetDatatype) Field {
	return Field{value, func(register uint32) Exprs {
		return append(f.Load(register), &expr.Lookup{SourceRegister: register, DestRegister: register, IsDestRegSet: true, SetName: name})
	}}
}
