package nft

import (
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// PortRange is the source ports that a translation may choose from.
type PortRange struct{ First, Last uint16 }

// The registers of a translation's ports. Register 1 holds its address.
const firstPortRegister, lastPortRegister = 2, 3

func (r PortRange) load() Exprs {
	return Exprs{
		&expr.Immediate{Register: firstPortRegister, Data: Big16(r.First)},
		&expr.Immediate{Register: lastPortRegister, Data: Big16(r.Last)},
	}
}

// MasqueradeTo gives a connection the host's address, and a source port of the range.
func MasqueradeTo(ports PortRange) Exprs {
	return append(ports.load(), &expr.Masq{ToPorts: true, RegProtoMin: firstPortRegister, RegProtoMax: lastPortRegister})
}

// TranslateSource gives a connection another source address. Only a connection's first translation
// counts, so with the address that it has already, this keeps later rules from changing it.
func (f Family) TranslateSource(addr Field) Exprs {
	return append(addr.Load(1), &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f.Number()), RegAddrMin: 1})
}

// TranslateSourcePort gives a connection a source port of the range, and leaves its address.
func (f Family) TranslateSourcePort(ports PortRange) Exprs {
	loads := append(f.Src().Load(1), ports.load()...)
	return append(loads, &expr.NAT{
		Type: expr.NATTypeSourceNAT, Family: uint32(f.Number()),
		RegAddrMin: 1, RegProtoMin: firstPortRegister, RegProtoMax: lastPortRegister,
	})
}

// RedirectTo translates a connection's destination.
func RedirectTo(to netip.AddrPort) Exprs {
	return Exprs{
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()},
		&expr.Immediate{Register: firstPortRegister, Data: Big16(to.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(FamilyOf(to.Addr()).Number()), RegAddrMin: 1, RegProtoMin: firstPortRegister},
	}
}

// RedirectBy translates a connection's destination to what a map has for the fields. The map's values
// are an address, and with withPort also a port. The rule ends if the map has no such key.
func (f Family) RedirectBy(name string, withPort bool, key ...Field) Exprs {
	const addr = unix.NFT_REG32_00
	translation := &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.Number()), RegAddrMin: addr}
	if withPort {
		translation.RegProtoMin = addr + f.AddrType().Bytes/wordLen
	}
	lookup := &expr.Lookup{SourceRegister: addr, DestRegister: addr, IsDestRegSet: true, SetName: name}
	return append(Concatenate(key...), lookup, translation)
}
