package tables

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The containers of other nodes are in the same sets as this node's, so the same rules judge both
// halves of a connection between nodes. This file has what is particular to such a connection: the
// refusal of an end that is not known.

// The sets that the inet table has if the domain has a cluster network.
const (
	// remote begins their names.
	remote = "remote_"
	// setOutsiders holds the remote containers that are known to have no identity.
	setOutsiders = remote + "outsiders"
	// setNodes holds all of the other nodes' own addresses.
	setNodes = remote + "nodes"
	// setPortsUnknown holds those of the nodes that do not tell their mapped ports.
	setPortsUnknown = setNodes + "_without_ports"
)

// spansNodes reports whether the domain has a cluster network.
func (b *builder) spansNodes() bool { return len(b.domain.Remote) > 0 }

func (b *builder) remoteSets(f nft.Family) {
	if b.spansNodes() {
		b.Set(f.Set(setNodes), f.AddrType())
		b.Set(f.Set(setPortsUnknown), f.AddrType())
		b.Set(f.Set(setOutsiders), f.AddrType())
	}
}

// clusterRanges returns the ranges of the domain's cluster networks in one family.
func (b *builder) clusterRanges(f nft.Family) (ranges []model.Span) {
	for _, c := range b.domain.Remote {
		ranges = append(ranges, c.Ranges...)
	}
	return slices.DeleteFunc(ranges, func(r model.Span) bool { return nft.FamilyOf(r.Own.Addr()) != f })
}

// elsewhere matches an address of the range that is for another node. Containers may still
// run on a subnet of the range that this node has had before.
func (b *builder) elsewhere(r model.Span, addr nft.Field) nft.Exprs {
	match := slices.Concat(addr.Inside(r.Whole), addr.Outside(r.Own))
	for _, subnet := range b.domain.Subnets {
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
	fromContainer := nft.In(f.Set(setContainers), f.Src())
	for _, r := range b.clusterRanges(f) {
		// A mapped port may lead to a network that is not in the domain. For the client that is the host.
		rule(f.Packet(), b.elsewhere(r, f.Src()), nft.NotIn(f.Set(setContainers), f.Dst()), nft.Accept())
		rule(f.Packet(), b.unknown(f, r, f.Src()), denied(spec.Ingress))
		rule(f.Packet(), b.unknown(f, r, f.Dst()), fromContainer, denied(spec.Egress))
		// A container of another network would arrive masqueraded, and be taken for this host.
		rule(f.Packet(), b.elsewhere(r, f.Dst()), f.Src().Outside(r.Own), fromContainer, denied(spec.Egress))
	}

	fromNode := nft.In(f.Set(setNodes), f.Src())
	if b.domain.NodesUnknown() {
		// Any address may be a node's, where a container would pass for this host.
		rule(f.Packet(), fromContainer, nft.NotIn(f.Set(setContainers), f.Dst()), denied(spec.Egress))
		fromNode = nil
	}

	// This is a container whose node did not know that the port is mapped. See sourcePorts.
	masqueraded := slices.Concat(fromNode, nft.DestinationTranslated(), nft.In(f.Set(setContainers), f.Dst()))
	for _, p := range spec.PortProtocols() {
		rule(f.Packet(), b.outsideRanges(f, f.Src()), masqueraded, fromPorts(p, containerPorts), denied(spec.Ingress))
	}
}

// outsideRanges tells a node's own addresses from its gateways, which are in setNodes too.
func (b *builder) outsideRanges(f nft.Family, addr nft.Field) (match nft.Exprs) {
	for _, r := range b.clusterRanges(f) {
		match = append(match, addr.Outside(r.Whole)...)
	}
	return match
}

// The source ports of a node's connections to another node's own addresses.
var (
	containerPorts = nft.PortRange{First: model.FirstContainerPort, Last: 65535}
	// hostPorts are those from which Linux picks by default.
	hostPorts = nft.PortRange{First: 32768, Last: model.FirstContainerPort - 1}
)

func fromPorts(p spec.Protocol, ports nft.PortRange) nft.Exprs {
	return slices.Concat(nft.Protocol().Is(byte(p)), nft.SrcPort().Between(nft.Big16(ports.First), nft.Big16(ports.Last)))
}

// sourcePorts lets another node tell this one's containers from its host, although both come with the
// host's address. A connection to a port that is known to be mapped has been translated by now, and so is
// not among these. The chain comes before every other that translates a source.
func (b *builder) sourcePorts() {
	if !b.spansNodes() {
		return
	}
	rule := b.Translating("source_ports", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-2)
	fromHost := nft.Route(expr.Fib{FlagSADDR: true, ResultADDRTYPE: true}).Is(nft.Native(unix.RTN_LOCAL)...)
	for _, f := range b.served() {
		name := f.Set("to_node")
		rule(f.Packet(), nft.In(f.Set(setNodes), f.Dst()), b.outsideRanges(f, f.Dst()), nft.GoTo(name))

		toNode := b.Chain(name)
		for _, kept := range b.domain.Unmasqueraded {
			if nft.FamilyOf(kept.From.Addr()) == f {
				toNode(f.Packet(), f.Src().Inside(kept.From), within(f.Dst(), kept.To), f.TranslateSource(f.Src()))
			}
		}
		for _, p := range spec.PortProtocols() {
			toNode(f.Packet(), nft.In(f.Set(setContainers), f.Src()), nft.Protocol().Is(byte(p)), nft.MasqueradeTo(containerPorts))
			// The operator may have widened the range from which the host's own sockets get their ports.
			toNode(f.Packet(), fromHost, fromPorts(p, containerPorts), f.TranslateSourcePort(hostPorts))
		}
	}
}

// within matches an address of the prefix, and needs no test if that has every address.
func within(addr nft.Field, prefix netip.Prefix) nft.Exprs {
	if prefix.Bits() == 0 {
		return nil
	}
	return addr.Inside(prefix)
}
