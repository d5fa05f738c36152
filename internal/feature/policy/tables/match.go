package tables

import (
	"net"
	"net/netip"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

type (
	exprs  = nftexpr.Exprs
	field  = nftexpr.Field
	family = nftexpr.Family
)

func priority() field { return nftexpr.Meta(nft.TypeClassID, expr.MetaKeyPRIORITY) }
func dstMAC() field   { return nftexpr.Payload(nft.TypeEtherAddr, expr.PayloadBaseLLHeader, 0) }
func srcMAC() field   { return nftexpr.Payload(nft.TypeEtherAddr, expr.PayloadBaseLLHeader, 6) }

// arpSender is the address that an ARP packet claims.
func arpSender() field { return nftexpr.Payload(nft.TypeIPAddr, expr.PayloadBaseNetworkHeader, 14) }

// advertised is the address that a neighbour advertisement claims, from a byte of it on.
func advertised(kind nft.SetDatatype, from int) field {
	return nftexpr.Payload(kind, expr.PayloadBaseTransportHeader, 8+uint32(from))
}

// setPriority stores register 1 in the packet's priority, where a lookup can use it.
func setPriority() expr.Any {
	return &expr.Meta{Key: expr.MetaKeyPRIORITY, Register: 1, SourceRegister: true}
}

func clearPriority() exprs {
	return exprs{&expr.Immediate{Register: 1, Data: nftexpr.Native(0)}, setPriority()}
}

// isVeth goes by the name that the stock plugins and the builtin driver give.
func isVeth(f field) exprs {
	start, _ := model.PTPLinks.Prefix()
	return f.Is([]byte(start)...)
}

// linkLocal returns the address that Linux derives from a MAC.
func linkLocal(mac net.HardwareAddr) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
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
	kind := nftexpr.Payload(nft.TypeICMP6Type, expr.PayloadBaseTransportHeader, 0)
	return slices.Concat(nftexpr.Protocol().Is(unix.IPPROTO_ICMPV6), kind.Between([]byte{first}, []byte{last}))
}
