package tables

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// discovery accepts the packets that IPv6 needs to find a neighbour. None of them can leave the link.
func (b *builder) discovery() {
	const hopLimitOffset, neverRouted = 7, 255
	rule := b.Chain(chainDiscovery)
	v6 := nft.IPv6
	hopLimit := nft.Payload(nftables.TypeInetProto, expr.PayloadBaseNetworkHeader, hopLimitOffset)
	rule(v6.Packet(), icmpv6(neighborSolicit, neighborAdvert), hopLimit.Is(neverRouted), nft.Accept())
	onLink := v6.Dst().Is(0xff, 0x02)
	rule(v6.Packet(), onLink, icmpv6(listenerReport, listenerDone), nft.Accept())
	rule(v6.Packet(), onLink, icmpv6(listenerReport2, listenerReport2), nft.Accept())
}

// closed drops the packets from or to an unknown container, and those with a forged source.
func (b *builder) closed() {
	rule := b.Chain(chainClosed)
	rule(nft.Jump(chainDiscovery))
	rule(nft.Count(), b.drop())
}

// screen stops a container that is not known yet, and anyone else who uses the address
// of one that is.
func (b *builder) screen() {
	rule := b.Chain(chainScreen)
	for _, f := range nft.Families() {
		rule(f.Packet(), nft.In(f.Set(setOrigins), nft.InLink(), f.Src()), nft.Return())
		rule(f.Packet(), nft.In(f.Set(setContainers), f.Src()), nft.GoTo(chainClosed))
	}
	for _, bridge := range b.realm.Bridges {
		rule(nft.InLink().Is(nft.LinkName(bridge)...), nft.GoTo(chainClosed))
	}
	for _, subnet := range b.realm.Subnets {
		f := nft.FamilyOf(subnet.Addr())
		rule(isVeth(nft.InLink()), f.Packet(), f.Src().Inside(subnet), nft.GoTo(chainClosed))
	}
}

// acceptGenuine is a short way through fromVeth for nearly all packets: those that come from no
// veth, or from their container's own address.
func (b *builder) acceptGenuine(rule nft.AddRule) {
	rule(isNoVeth(nft.InLink()), nft.Accept())
	for _, f := range b.served() {
		var notICMPv6 nft.Exprs
		if f == nft.IPv6 {
			notICMPv6 = nft.Protocol().IsNot(unix.IPPROTO_ICMPV6)
		}
		rule(f.Packet(), notICMPv6, nft.In(f.Set(setOrigins), nft.InLink(), f.Src()), nft.Accept())
	}
}

// fromVeth checks the packets that reach the host straight from a veth: all of ptp's, and any
// that a bridge hands over unfiltered because it is addressed to 01:80:c2:00:00:0x.
func (b *builder) fromVeth() {
	rule := b.Chain(chainFromVeth)
	rule(nft.IPv6.Packet(), icmpv6(routerSolicit, routerAdvert), b.drop())
	for _, f := range nft.Families() {
		rule(f.Packet(), nft.In(f.Set(setOrigins), nft.InLink(), f.Src()), nft.Accept())
	}
	rule(nft.Jump(chainDiscovery))
	rule(nft.In(setForged, nft.InLink()))
	rule(b.drop())
}
