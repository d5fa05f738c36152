package tables

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// A container's connection to a mapped port of another node is translated on its own node. If that node
// has not heard of the port yet, the connection is masqueraded instead, and arrives with the address of
// its host. The source port tells the two apart: a container gets one of containerPorts, and the cluster
// network's own table keeps the host out of them.

var containerPorts = nft.PortRange{First: model.FirstContainerPort, Last: 65535}

// FromNodeItself is on each connection to a mapped port that has been found to come from another node's host.
const FromNodeItself nft.Label = 117

// sourcePorts is the client's side. A connection to a port that is known to be mapped has been translated
// by now, and so is not among these. The chain comes before every other that translates a source.
func (b *builder) sourcePorts() {
	if !b.spansNodes() {
		return
	}
	rule := b.Translating("source_ports", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-2)
	for _, f := range b.served() {
		name := f.Set("to_node")
		rule(f.Packet(), b.outsideRanges(f, f.Dst()), nft.In(f.Set(setNodes), f.Dst()), nft.GoTo(name))

		toNode := b.Chain(name)
		for _, kept := range b.realm.Unmasqueraded {
			if nft.FamilyOf(kept.From.Addr()) == f {
				toNode(f.Packet(), f.Src().Inside(kept.From), within(f.Dst(), kept.To), f.TranslateSource(f.Src()))
			}
		}
		for _, p := range spec.PortProtocols() {
			toNode(f.Packet(), nft.In(f.Set(setContainers), f.Src()), nft.Protocol().Is(byte(p)), nft.MasqueradeTo(containerPorts))
		}
	}
}

// refuseMasqueraded is the server's side. It denies such a container at a mapped port, since its job is not known.
// Only connections whose destination has been translated come to its rules.
func (b *builder) refuseMasqueraded(rule nft.AddRule, f nft.Family) {
	fromNodesOwnAddr := b.outsideRanges(f, f.Src())
	if !b.realm.NodesUnknown() { // Otherwise any address may be a node's.
		fromNodesOwnAddr = append(fromNodesOwnAddr, nft.In(f.Set(setNodes), f.Src())...)
	}
	toContainer := nft.In(f.Set(setContainers), f.Dst())
	fromContainerPort := nft.SrcPort().Between(nft.Big16(containerPorts.First), nft.Big16(containerPorts.Last))
	for _, p := range spec.PortProtocols() {
		rule(f.Packet(), fromNodesOwnAddr, toContainer, nft.Protocol().Is(byte(p)), fromContainerPort, denied(spec.Ingress))
	}
	// A node that takes this one's address for one outside the cluster gives its containers any port.
	fromUnawareNode := slices.Concat(b.outsideRanges(f, f.Src()), nft.In(f.Set(setUnaware), f.Src()))
	rule(f.Packet(), fromUnawareNode, toContainer, denied(spec.Ingress))
	// Every node does so with an address that this one has gained, until its agent has told them.
	fromAnyNode := slices.Concat(b.outsideRanges(f, f.Src()), nft.In(f.Set(setNodes), f.Src()))
	rule(f.Packet(), fromAnyNode, toContainer, nft.NotIn(f.Set(setTold), f.OriginalDst()), denied(spec.Ingress))
	rule(f.Packet(), fromAnyNode, toContainer, FromNodeItself.Set())
}

// refuseUntoldSource is the client's side of the same. Masquerading may pick an address that this node has
// gained, and the other node would take the container for a machine outside.
// rule adds to a chain that comes after all translation.
func (b *builder) refuseUntoldSource(rule nft.AddRule) {
	if !b.spansNodes() {
		return
	}
	rule(nft.Established(), nft.Accept())
	for _, f := range b.served() {
		toNode := slices.Concat(b.outsideRanges(f, f.Dst()), nft.In(f.Set(setNodes), f.Dst()))
		masqueraded := slices.Concat(nft.In(f.Set(setContainers), f.OriginalSrc()), nft.NotIn(f.Set(setContainers), f.Src()))
		rule(f.Packet(), toNode, masqueraded, nft.NotIn(f.Set(setTold), f.Src()), nft.Count(), nft.Drop())
	}
}

// outsideRanges tells a node's own addresses from its gateways, which are in setNodes too.
func (b *builder) outsideRanges(f nft.Family, addr nft.Field) (match nft.Exprs) {
	for _, r := range b.clusterRanges(f) {
		match = append(match, addr.Outside(r.Whole)...)
	}
	return match
}

// within matches an address of the prefix, and needs no test if that has every address.
func within(addr nft.Field, prefix netip.Prefix) nft.Exprs {
	if prefix.Bits() == 0 {
		return nil
	}
	return addr.Inside(prefix)
}
