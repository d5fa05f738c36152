package nft

import (
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Exprs is a rule, or a condition or action within one.
type Exprs = []expr.Any

// Is matches if the field starts with value.
func (f Field) Is(value ...byte) Exprs {
	return append(f.Load(1), &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value})
}

// IsNot is the opposite of Is.
func (f Field) IsNot(value ...byte) Exprs {
	return append(f.Load(1), &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: value})
}

// Between matches a value from first to last, both included.
func (f Field) Between(first, last []byte) Exprs {
	if slices.Equal(first, last) {
		return f.Is(first...)
	}
	return append(f.Load(1), &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last})
}

// Within is Between for an address.
func (f Field) Within(r netipx.IPRange) Exprs { return f.Between(r.From().AsSlice(), r.To().AsSlice()) }

// Inside matches an address of the prefix. It uses a mask, which costs a packet far less than a range.
func (f Field) Inside(p netip.Prefix) Exprs { return f.network(p).Is(p.Masked().Addr().AsSlice()...) }

// Outside is the opposite of Inside.
func (f Field) Outside(p netip.Prefix) Exprs {
	return f.network(p).IsNot(p.Masked().Addr().AsSlice()...)
}

func (f Field) network(p netip.Prefix) Field {
	return f.Masked(net.CIDRMask(p.Bits(), p.Addr().BitLen()))
}

// Compare is Is or IsNot, as equal says.
func (f Field) Compare(equal bool, value []byte) Exprs {
	if equal {
		return f.Is(value...)
	}
	return f.IsNot(value...)
}

// HasAny matches if one of the bits is set.
func (f Field) HasAny(bits []byte) Exprs { return f.Masked(bits).IsNot(make([]byte, len(bits))...) }

// HasNone is the opposite of HasAny.
func (f Field) HasNone(bits []byte) Exprs { return f.Masked(bits).Is(make([]byte, len(bits))...) }

// Established matches a packet of a connection that has been answered, or an ICMP error about one.
func Established() Exprs {
	return Tracked(expr.CtKeySTATE).HasAny(Native(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED))
}

// Some bits of a tracked connection's status.
const (
	// StatusAssured is set once a handshake is over, or once UDP has flowed both ways for a moment.
	StatusAssured = 1 << 2 // IPS_ASSURED
	// These say which of its ends is translated.
	StatusSNAT = 1 << 4 // IPS_SRC_NAT
	StatusDNAT = 1 << 5 // IPS_DST_NAT
)

// DestinationTranslated matches both directions of a connection that has undergone DNAT.
func DestinationTranslated() Exprs { return Tracked(expr.CtKeySTATUS).HasAny(Native(StatusDNAT)) }

// FromClient matches a packet that goes the same way as the first of its connection.
func FromClient() Exprs {
	const original = 0 // IP_CT_DIR_ORIGINAL
	return Tracked(expr.CtKeyDIRECTION).Is(original)
}

// Concatenate loads the fields into consecutive registers, from register 1 on.
func Concatenate(fields ...Field) (loads Exprs) {
	register := uint32(unix.NFT_REG32_00)
	for _, f := range fields {
		loads = append(loads, f.Load(register)...)
		register += (f.Kind.Bytes + 3) / 4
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
