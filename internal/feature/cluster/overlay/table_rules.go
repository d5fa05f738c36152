package overlay

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// builder puts the chains of one network's table together.
type builder struct {
	nft.Builder
	topology.Membership
	// transport is nil in a network without a tunnel.
	transport Transport
	detour    detour
	spans     []span
}

// span is one of the network's ranges, and this node's subnet of it.
type span struct {
	nft.Family
	whole, own netip.Prefix
}

// elsewhere matches an address of the range that is another node's.
func (s span) elsewhere(addr nft.Field) nft.Exprs {
	return slices.Concat(s.Packet(), addr.Inside(s.whole), addr.Outside(s.own))
}

const chainFromTunnel = "from_tunnel"

// arrival drops forged packets. Its chain comes before connection tracking, which they could mislead.
func (b *builder) arrival() {
	rule := b.Hooked("prerouting", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)
	if b.transport != nil {
		arriving := b.Chain(chainFromTunnel)
		rule(b.fromTunnel(), nft.GoTo(chainFromTunnel))
		b.transport.guardOuterPackets(b, rule)
		b.guardInnerPackets(arriving)
	}
	// This is strict rp_filter for the ranges alone. Every later rule can then trust a source in them.
	noWayBack := nft.Route(expr.Fib{FlagSADDR: true, FlagIIF: true, ResultOIF: true}).Is(nft.Native(0)...)
	for _, s := range b.spans {
		rule(s.Packet(), s.Src().Inside(s.whole), noWayBack, nft.Count(), nft.Drop())
	}
}

// guardInnerPackets lets out of the tunnel only what another node can have sent.
func (b *builder) guardInnerPackets(rule nft.AddRule) {
	for _, s := range b.spans {
		rule(s.elsewhere(s.Src()), nft.Accept())
	}
	if Encrypts(b.Tunnel) {
		b.admitPeersOwnAddrs(rule)
	}
	rule(nft.Count(), nft.Drop())
}

func (b *builder) fromTunnel() nft.Exprs {
	return nft.InLink().Is(nft.LinkName(linkName(b.transport, b.Network))...)
}

// noRelay lets only this host and its containers start a connection through it to another node's. Any other
// source would be masqueraded on the way, and the other node would take it for this host.
//
// Its chain translates nothing, and has that type so that only a connection's first packet meets it.
func (b *builder) noRelay() {
	rule := b.Translating("no_relay", nftables.ChainHookPostrouting, nft.FirstTranslation)
	forwarded := nft.Route(expr.Fib{FlagSADDR: true, ResultADDRTYPE: true}).IsNot(nft.Native(unix.RTN_LOCAL)...)
	for _, s := range b.spans {
		rule(s.Packet(), s.Src().Outside(s.own), s.Dst().Inside(s.whole), s.Dst().Outside(s.own), forwarded, nft.Count(), nft.Drop())
	}
}

// sourceNAT keeps connections to other nodes from being masqueraded. Only the first translation of
// a connection counts, even if it changes nothing, and this chain comes before every masquerading
// rule, whether ours or another program's.
func (b *builder) sourceNAT() {
	rule := b.Translating("postrouting", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-1)
	for _, s := range b.spans {
		keepSource := s.TranslateSource(s.Src())
		rule(s.elsewhere(s.Dst()), s.Src().Inside(s.own), keepSource)
		// A process of the host's that has bound another address than the gateway's could get no reply.
		gateway := nft.Constant(s.AddrType(), model.GatewayOf(s.own).AsSlice())
		rule(s.elsewhere(s.Dst()), s.TranslateSource(gateway))
		b.lowerHostPorts(rule, s)
	}
}
