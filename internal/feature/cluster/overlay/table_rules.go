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
	spans []span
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

// toNode matches a packet from one of this node's containers to another node's own address.
func (s span) toNode() nft.Exprs {
	return slices.Concat(s.Packet(), s.Src().Inside(s.own), nft.In(s.Set(setPeers), s.Dst()))
}

// arrival comes before connection tracking, which a forged packet could mislead.
func (b *builder) arrival() {
	rule := b.Hooked("prerouting", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)
	if b.Tunnel != topology.TunnelNever {
		b.outerPackets(rule)
		b.innerPackets(rule)
	}
	// This is strict rp_filter for the ranges alone. Every later rule can then trust a source in them.
	noWayBack := nft.Route(expr.Fib{FlagSADDR: true, FlagIIF: true, ResultOIF: true}).Is(nft.Native(0)...)
	for _, s := range b.spans {
		rule(s.Packet(), s.Src().Inside(s.whole), noWayBack, nft.Count(), nft.Drop())
	}
}

// outerPackets lets packets with our VNI pass only between peers, on the cluster's interface.
// That also stops one that a container has made, which masquerading would give the node's address.
//
// They are not tracked, so neither an inner packet's mark nor a mapped port gets them translated.
func (b *builder) outerPackets(arriving nft.AddRule) {
	const name = "to_tunnel"
	carrier := nft.LinkName(b.Interface)
	untracked := nft.Exprs{&expr.Notrack{}}
	f := nft.FamilyOf(b.Self.Addrs[0].Addr())

	arriving(b.ourVXLAN(), nft.GoTo(name))
	rule := b.Chain(name)
	rule(nft.InLink().Is(carrier...), f.Packet(), nft.In(f.Set(setPeers), f.Src()), untracked, nft.Accept())
	rule(nft.Count(), nft.Drop())

	// The cluster's interface may encrypt, where another route to a peer would not.
	leaving := b.Hooked("output", nftables.ChainHookOutput, *nftables.ChainPriorityRaw)
	leaving(b.ourVXLAN(), nft.OutLink().Is(carrier...), untracked, nft.Accept())
	leaving(b.ourVXLAN(), nft.Count(), nft.Drop())
}

// ourVXLAN matches the outer packets of this network's tunnel.
func (b *builder) ourVXLAN() nft.Exprs {
	const udpHeaderLen, vniOffset = 8, 4
	vni := nft.Payload(nftables.SetDatatype{Bytes: 3}, expr.PayloadBaseTransportHeader, udpHeaderLen+vniOffset)
	return slices.Concat(
		nft.Protocol().Is(unix.IPPROTO_UDP),
		nft.DstPort().Is(nft.Big16(b.Port)...),
		vni.Is(byte(b.VNI>>16), byte(b.VNI>>8), byte(b.VNI)),
	)
}

// innerPackets lets out of the tunnel only what another node can have sent.
func (b *builder) innerPackets(arriving nft.AddRule) {
	const name = "from_tunnel"
	arriving(b.fromTunnel(), nft.GoTo(name))
	rule := b.Chain(name)
	for _, s := range b.spans {
		rule(s.elsewhere(s.Src()), nft.Accept())
		if b.TunnelsToNodes() {
			// This is a node's reply to a container. The check of its route back needs the mark.
			rule(s.Packet(), nft.In(s.Set(setPeers), s.Src()), setRouteMark(), nft.Accept())
		}
	}
	rule(nft.Count(), nft.Drop())
}

func (b *builder) fromTunnel() nft.Exprs {
	return nft.InLink().Is(nft.LinkName(topology.TunnelLink(b.Network))...)
}

func (b *builder) forward() {
	const beforePolicy = -145
	rule := b.Hooked("forward", nftables.ChainHookForward, beforePolicy)
	if b.TunnelsToNodes() {
		b.markForNodes(rule)
	}
	rule(nft.Established(), nft.Accept())
	// Any other source would be masqueraded on the way, and the other node would take it for this host.
	for _, s := range b.spans {
		rule(s.elsewhere(s.Dst()), s.Src().Outside(s.own), nft.Count(), nft.Drop())
	}
}

// markForNodes has the connections that a container starts to other nodes routed through the
// tunnel. A container's replies get no mark, since they must go back the way that their clients
// came. The mark is cleared as soon as the packet has been routed.
func (b *builder) markForNodes(routed nft.AddRule) {
	const afterDestinationNAT = -90
	notMasqueraded := nft.Tracked(expr.CtKeySTATUS).HasNone(nft.Native(nft.StatusSNAT))
	rule := b.Hooked("to_nodes", nftables.ChainHookPrerouting, afterDestinationNAT)
	for _, s := range b.spans {
		rule(s.toNode(), nft.FromClient(), notMasqueraded, setRouteMark())
		routed(s.toNode(), clearRouteMark())
	}
	routed(b.fromTunnel(), clearRouteMark())
}

func setRouteMark() nft.Exprs   { return nft.SetMark(topology.NodeRouteMark, topology.NodeRouteMark) }
func clearRouteMark() nft.Exprs { return nft.SetMark(topology.NodeRouteMark, 0) }

// sourceNAT comes before every masquerading rule, ours or another program's. The first
// translation of a connection counts, even one that changes nothing.
func (b *builder) sourceNAT() {
	rule := b.Translating("postrouting", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-1)
	for _, s := range b.spans {
		keepSource := s.translateTo(s.Src())
		rule(s.elsewhere(s.Dst()), s.Src().Inside(s.own), keepSource)
		// A process of the host's that has bound another address than the gateway's could get no reply.
		gateway := nft.Constant(s.AddrType(), model.GatewayOf(s.own).AsSlice())
		rule(s.elsewhere(s.Dst()), s.translateTo(gateway))
		if b.Policy {
			// The other node's policy must see which container uses its mapped ports.
			rule(s.toNode(), keepSource)
		}
	}
}

func (s span) translateTo(source nft.Field) nft.Exprs {
	return append(source.Load(1), &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(s.Number()), RegAddrMin: 1})
}
