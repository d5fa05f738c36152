package tables

import (
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The containers of other nodes are in the same sets as this node's, so the same rules judge both
// halves of a connection between nodes. This file has what is particular to such a connection: the
// refusal of an end that is not known.

// The sets that the inet table has if the realm has a cluster network.
const (
	// remote begins their names.
	remote = "remote_"
	// setOutsiders holds the remote containers that are known to have no identity.
	setOutsiders = remote + "outsiders"
	// setNodes holds all of the other nodes' own addresses.
	setNodes = remote + "nodes"
	// setPortsUnknown holds those of the nodes that do not tell their mapped ports.
	setPortsUnknown = setNodes + "_without_ports"
	// setUnaware holds those of the nodes that may not have heard of this one's addresses.
	setUnaware = setNodes + "_unaware"
	// setTold holds this node's own addresses that the others have been told of.
	setTold = setNodes + "_told"
)

// spansNodes reports whether the realm has a cluster network.
func (b *builder) spansNodes() bool { return len(b.realm.Remote) > 0 }

func (b *builder) remoteSets(f nft.Family) {
	if b.spansNodes() {
		b.Set(f.Set(setNodes), f.AddrType())
		b.Set(f.Set(setPortsUnknown), f.AddrType())
		b.Set(f.Set(setUnaware), f.AddrType())
		b.Set(f.Set(setTold), f.AddrType())
		b.Set(f.Set(setOutsiders), f.AddrType())
	}
}

// clusterRanges returns the ranges of the realm's cluster networks in one family.
func (b *builder) clusterRanges(f nft.Family) (ranges []model.Span) {
	for _, c := range b.realm.Remote {
		ranges = append(ranges, c.Ranges...)
	}
	return slices.DeleteFunc(ranges, func(r model.Span) bool { return nft.FamilyOf(r.Own.Addr()) != f })
}

// elsewhere matches an address of the range that is for another node. Containers may still
// run on a subnet of the range that this node has had before.
func (b *builder) elsewhere(r model.Span, addr nft.Field) nft.Exprs {
	match := slices.Concat(addr.Inside(r.Whole), addr.Outside(r.Own))
	for _, subnet := range b.realm.Subnets {
		if subnet != r.Own && subnet.Overlaps(r.Whole) {
			match = append(match, addr.Outside(subnet)...)
		}
	}
	return match
}

// noRemoteContainer matches an address that no other node has listed for a container. It is also true
// of this node's containers that have no identity.
func noRemoteContainer(f nft.Family, addr nft.Field) nft.Exprs {
	return slices.Concat(nft.NotIn(f.Set(setIdentified), addr), nft.NotIn(f.Set(setOutsiders), addr))
}

// unknown matches an address of the range that is another node's, and that it has not listed.
func (b *builder) unknown(f nft.Family, r model.Span, addr nft.Field) nft.Exprs {
	return slices.Concat(b.elsewhere(r, addr), noRemoteContainer(f, addr), nft.NotIn(f.Set(setNodes), addr))
}

// toThisHost leaves a packet from another node's container to that node, which knows as well as this
// one that it is for a host.
func (b *builder) toThisHost(rule nft.AddRule, f nft.Family) {
	for _, r := range b.clusterRanges(f) {
		rule(f.Packet(), b.elsewhere(r, f.Src()), nft.Accept())
	}
}

// betweenNodes denies a forwarded packet between one of this node's containers and an end that no
// rule can be applied to.
func (b *builder) betweenNodes(rule nft.AddRule, f nft.Family) {
	if !b.spansNodes() {
		return
	}
	fromOurContainer := nft.In(f.Set(setContainers), f.Src())
	toNoneOfOurContainers := nft.NotIn(f.Set(setContainers), f.Dst())
	for _, r := range b.clusterRanges(f) {
		fromOtherNode := b.elsewhere(r, f.Src())
		toOtherNode := b.elsewhere(r, f.Dst())
		fromUnknown := b.unknown(f, r, f.Src())
		toUnknown := b.unknown(f, r, f.Dst())
		fromOtherNetwork := f.Src().Outside(r.Own)

		// A mapped port has led the packet to a network that is not under this policy. The client's node
		// has judged it as a connection to this host, and there is nothing more to judge.
		rule(f.Packet(), fromOtherNode, toNoneOfOurContainers, nft.Accept())
		// An address that its node has not listed may be any job's, so it is refused in both directions.
		rule(f.Packet(), fromUnknown, denied(spec.Ingress))
		rule(f.Packet(), toUnknown, fromOurContainer, denied(spec.Egress))
		// A container of another network would arrive masqueraded, and the other node would take it for this host.
		rule(f.Packet(), toOtherNode, fromOtherNetwork, fromOurContainer, denied(spec.Egress))
	}
	if b.realm.NodesUnknown() {
		// Any address may be a node's, where a container would pass for this host.
		rule(f.Packet(), fromOurContainer, toNoneOfOurContainers, denied(spec.Egress))
	}
	mapped := f.Set("to_mapped_port")
	rule(f.Packet(), nft.DestinationTranslated(), nft.Jump(mapped))
	b.refuseMasqueraded(b.Chain(mapped), f)
}
