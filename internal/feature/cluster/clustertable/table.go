package clustertable

import (
	"net/netip"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

// setPeers holds the other nodes' own addresses, and exists for each family.
const setPeers = "peers"

// builder puts one network's table together.
type builder struct {
	*nftexpr.Builder
	model.Mesh
	ranges []span
}

// span is a range, and this node's subnet of it.
type span struct {
	nftexpr.Family
	whole, own netip.Prefix
}

// elsewhere matches an address of the range that is another node's.
func (s span) elsewhere(addr nftexpr.Field) nftexpr.Exprs {
	return slices.Concat(s.Packet(), addr.Inside(s.whole), addr.Outside(s.own))
}

func tableOf(m model.Mesh) nftables.Table {
	b := builder{Builder: nftexpr.NewBuilder(&nft.Table{Name: TableName(m.Network), Family: nft.TableFamilyINet}), Mesh: m}
	for i, r := range m.Ranges {
		b.ranges = append(b.ranges, span{nftexpr.FamilyOf(r.Subnet.Addr()), r.Subnet, m.Self.Subnets[i]})
	}
	b.peers()
	b.arrival()
	b.forward()
	b.sourceNAT()
	return b.Table
}

func (b builder) peers() {
	for _, f := range nftexpr.Families() {
		b.Set(f.Set(setPeers), f.AddrType())
	}
	for _, addr := range b.PeerAddrs() {
		b.Elements = append(b.Elements, nftables.Element{Set: nftexpr.FamilyOf(addr).Set(setPeers), Key: nftexpr.Key(addr.AsSlice())})
	}
}

// arrival comes before connection tracking, which a forged packet could mislead.
func (b builder) arrival() {
	rule := b.Hooked("prerouting", nft.ChainHookPrerouting, *nft.ChainPriorityRaw)
	if b.Tunnel != model.TunnelNever {
		b.outerPackets(rule)
		b.innerPackets(rule)
	}
	// This is strict rp_filter for the ranges alone. Every later rule can then trust a source in them.
	noWayBack := nftexpr.Exprs{
		&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: nftexpr.Native(0)},
	}
	for _, s := range b.ranges {
		rule(s.Packet(), s.Src().Inside(s.whole), noWayBack, counted(nftexpr.Drop()))
	}
}

// outerPackets lets our VNI pass only between peers, on the cluster's interface. That also
// stops a container's copy, which masquerading would give the node's address.
//
// They are not tracked, so that no mark of an inner packet and no mapped port has them translated.
func (b builder) outerPackets(arriving func(...nftexpr.Exprs)) {
	const name, vniOffset = "to_tunnel", 8 + 4
	vni := nftexpr.Payload(nft.SetDatatype{Bytes: 3}, expr.PayloadBaseTransportHeader, vniOffset)
	ours := slices.Concat(nftexpr.Protocol().Is(unix.IPPROTO_UDP), nftexpr.DstPort().Is(nftexpr.Big16(b.Port)...),
		vni.Is(byte(b.VNI>>16), byte(b.VNI>>8), byte(b.VNI)))
	carrier, untracked := nftexpr.LinkName(b.Interface), append(nftexpr.Exprs{&expr.Notrack{}}, nftexpr.Accept()...)

	arriving(ours, nftexpr.GoTo(name))
	rule, f := b.Chain(name), nftexpr.FamilyOf(b.Self.Addrs[0].Addr())
	rule(nftexpr.InLink().Is(carrier...), f.Packet(), nftexpr.In(f.Set(setPeers), f.Src()), untracked)
	rule(counted(nftexpr.Drop()))

	// If the interface encrypts, another route to a peer would not.
	leaving := b.Hooked("output", nft.ChainHookOutput, *nft.ChainPriorityRaw)
	leaving(ours, nftexpr.OutLink().Is(carrier...), untracked)
	leaving(ours, counted(nftexpr.Drop()))
}

func (b builder) innerPackets(arriving func(...nftexpr.Exprs)) {
	const name = "from_tunnel"
	arriving(b.fromTunnel(), nftexpr.GoTo(name))
	rule := b.Chain(name)
	for _, s := range b.ranges {
		rule(s.elsewhere(s.Src()), nftexpr.Accept())
		if b.TunnelsToNodes() { // a reply, whose reverse path is found by the mark
			rule(s.Packet(), nftexpr.In(s.Set(setPeers), s.Src()), mark(model.NodeRouteMark), nftexpr.Accept())
		}
	}
	rule(counted(nftexpr.Drop()))
}

func (b builder) fromTunnel() nftexpr.Exprs {
	return nftexpr.InLink().Is(nftexpr.LinkName(model.TunnelLink(b.Network))...)
}

func (b builder) forward() {
	const beforePolicy = -145
	rule := b.Hooked("forward", nft.ChainHookForward, beforePolicy)
	if b.TunnelsToNodes() {
		b.markForNodes(rule)
	}
	rule(nftexpr.Established(), nftexpr.Accept())
	// Anyone else would be masqueraded on the way, and pass there for this host.
	for _, s := range b.ranges {
		rule(s.elsewhere(s.Dst()), s.Src().Outside(s.own), counted(nftexpr.Drop()))
	}
}

// markForNodes has a container's own connections to other nodes routed through the tunnel.
// Its replies must go back the way that their clients came. The mark lasts only until then.
func (b builder) markForNodes(routed func(...nftexpr.Exprs)) {
	const afterDestinationNAT, original, statusSNAT = -90, 0, 1 << 4
	notMasqueraded := nftexpr.Conn(expr.CtKeySTATUS).HasNone(nftexpr.Native(statusSNAT))
	rule := b.Hooked("to_nodes", nft.ChainHookPrerouting, afterDestinationNAT)
	for _, s := range b.ranges {
		rule(toNode(s), nftexpr.Conn(expr.CtKeyDIRECTION).Is(original), notMasqueraded, mark(model.NodeRouteMark))
		routed(toNode(s), mark(0))
	}
	routed(b.fromTunnel(), mark(0))
}

func toNode(s span) nftexpr.Exprs {
	return slices.Concat(s.Packet(), s.Src().Inside(s.own), nftexpr.In(s.Set(setPeers), s.Dst()))
}

// sourceNAT comes before every masquerading rule, ours or another program's. The first
// translation of a connection counts, even one that changes nothing.
func (b builder) sourceNAT() {
	rule := b.Translating("postrouting", nft.ChainHookPostrouting, *nft.ChainPriorityNATSource-1)
	for _, s := range b.ranges {
		to := func(load expr.Any) nftexpr.Exprs {
			return nftexpr.Exprs{load, &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(s.Number()), RegAddrMin: 1}}
		}
		rule(s.elsewhere(s.Dst()), s.Src().Inside(s.own), to(s.Src().Load(1)))
		// A process of the host's that has bound another address could get no reply.
		rule(s.elsewhere(s.Dst()), to(&expr.Immediate{Register: 1, Data: model.GatewayOf(s.own).AsSlice()}))
		if b.Policy { // the other node must see who uses its mapped ports
			rule(toNode(s), to(s.Src().Load(1)))
		}
	}
}

// mark sets the packet's model.NodeRouteMark to value, which is that bit or 0.
func mark(value uint32) nftexpr.Exprs {
	return nftexpr.Exprs{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: nftexpr.Native(^model.NodeRouteMark), Xor: nftexpr.Native(value)},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true},
	}
}

func counted(verdict nftexpr.Exprs) nftexpr.Exprs {
	return append(nftexpr.Exprs{&expr.Counter{}}, verdict...)
}
