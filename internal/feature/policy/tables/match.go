package tables

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

func priority() nft.Field { return nft.Meta(nftables.TypeClassID, expr.MetaKeyPRIORITY) }
func dstMAC() nft.Field   { return nft.Payload(nftables.TypeEtherAddr, expr.PayloadBaseLLHeader, 0) }
func srcMAC() nft.Field   { return nft.Payload(nftables.TypeEtherAddr, expr.PayloadBaseLLHeader, 6) }

// arpSender is the address that an ARP packet gives as its sender's.
func arpSender() nft.Field {
	return nft.Payload(nftables.TypeIPAddr, expr.PayloadBaseNetworkHeader, 14)
}

// advertised is the address that a neighbour advertisement is for, from one of its bytes on.
func advertised(kind nftables.SetDatatype, from int) nft.Field {
	return nft.Payload(kind, expr.PayloadBaseTransportHeader, 8+uint32(from))
}

// setPriority stores a value in the packet's priority, where a later lookup can use it.
func setPriority(value nft.Field) nft.Exprs { return nft.SetMeta(expr.MetaKeyPRIORITY, value) }

func clearPriority() nft.Exprs { return setPriority(nft.Constant(nftables.TypeClassID, nft.Native(0))) }

// isVeth matches a link that is named as the stock plugins and the builtin driver name their veths.
func isVeth(f nft.Field) nft.Exprs {
	start, _ := model.PTPLinks.Prefix()
	return f.Is([]byte(start)...)
}

func isNoVeth(f nft.Field) nft.Exprs {
	start, _ := model.PTPLinks.Prefix()
	return f.IsNot([]byte(start)...)
}

// isOurVeth matches a known container's veth. The test of the name spares other packets the lookup.
func isOurVeth(f nft.Field) nft.Exprs { return slices.Concat(isVeth(f), nft.In(setVeths, f)) }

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

func icmpv6(first, last byte) nft.Exprs {
	kind := nft.Payload(nftables.TypeICMP6Type, expr.PayloadBaseTransportHeader, 0)
	return slices.Concat(nft.Protocol().Is(unix.IPPROTO_ICMPV6), kind.Between([]byte{first}, []byte{last}))
}

func packetType() nft.Field { return nft.Meta(nftables.TypePktType, expr.MetaKeyPKTTYPE) }
