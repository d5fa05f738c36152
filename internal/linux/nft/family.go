package nft

import (
	"net/netip"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// Family is an IP version.
type Family model.Family

// The two families.
const (
	IPv4 = Family(model.IPv4)
	IPv6 = Family(model.IPv6)
)

// Families lists both families.
func Families() [2]Family { return [2]Family{IPv4, IPv6} }

// FamilyOf returns the family of addr.
func FamilyOf(addr netip.Addr) Family { return Family(model.FamilyOf(addr)) }

func pick[T any](f Family, v4, v6 T) T {
	if f == IPv4 {
		return v4
	}
	return v6
}

// Set returns the name of the family's copy of a set or chain, such as "peers_v4".
func (f Family) Set(name string) string { return name + "_v" + strconv.Itoa(int(f)) }

// AddrType is the type of a set of the family's addresses.
func (f Family) AddrType() nftables.SetDatatype {
	return pick(f, nftables.TypeIPAddr, nftables.TypeIP6Addr)
}

// Src is the source address.
func (f Family) Src() Field {
	return Payload(f.AddrType(), expr.PayloadBaseNetworkHeader, pick[uint32](f, 12, 8))
}

// Dst is the destination address.
func (f Family) Dst() Field {
	return Payload(f.AddrType(), expr.PayloadBaseNetworkHeader, pick[uint32](f, 16, 24))
}

// OriginalSrc is the source address of the connection's first packet, before any NAT.
func (f Family) OriginalSrc() Field {
	return Field{f.AddrType(), Tracked(pick[expr.CtKey](f, unix.NFT_CT_SRC_IP, unix.NFT_CT_SRC_IP6)).Load}
}

// OriginalDst is the same for its destination.
func (f Family) OriginalDst() Field {
	return Field{f.AddrType(), Tracked(pick[expr.CtKey](f, unix.NFT_CT_DST_IP, unix.NFT_CT_DST_IP6)).Load}
}

// Number is netfilter's number for the family.
func (f Family) Number() byte { return pick[byte](f, unix.NFPROTO_IPV4, unix.NFPROTO_IPV6) }

// Packet matches the family in an inet table.
func (f Family) Packet() Exprs { return Meta(nftables.TypeNFProto, expr.MetaKeyNFPROTO).Is(f.Number()) }

// Frame matches the family in a bridge table.
func (f Family) Frame() Exprs { return EtherType(pick[uint16](f, unix.ETH_P_IP, unix.ETH_P_IPV6)) }

// EtherType matches the type in a frame as it was sent. A frame with a VLAN tag has the tag's type.
func EtherType(kind uint16) Exprs {
	return Payload(nftables.TypeEtherType, expr.PayloadBaseLLHeader, 12).Is(Big16(kind)...)
}
