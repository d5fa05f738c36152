package cluster

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Part is the feature's share of a snapshot of the ledger.
type Part struct {
	// Meshes are the cluster networks in which the node has a subnet, whether or not a call has stored
	// their networks since boot. A sample has only the peers that its edits need.
	Meshes []topology.Mesh
	// Lists are the peers' containers. Below the depth Whole, only those that the edits concern are read.
	Lists []topology.PeerContainers

	// keys says where the private keys are. They are read only when a link lacks its own.
	keys overlay.Keys
	// neverJoined says that the host has been no node since it was last reset, so the kernel holds
	// nothing of ours to clean up. Such a host pays one failed system call for the feature.
	neverJoined bool
}

// PartOf returns the feature's part of a snapshot.
func PartOf(s desired.Snapshot) Part { return desired.PartOf[Part](s) }

// LocalDirectory returns a snapshot's directory without the other nodes, which may be thousands.
func LocalDirectory(s desired.Snapshot) model.Directory { return s.WithPart(Part{}).Directory() }

// Mesh returns a network's mesh, or nil if the node is no member.
func (p Part) Mesh(network string) *topology.Mesh {
	if i := slices.IndexFunc(p.Meshes, func(m topology.Mesh) bool { return m.Network == network }); i >= 0 {
		return &p.Meshes[i]
	}
	return nil
}

// isCluster reports whether a network goes on beyond this host.
func isCluster(n model.Network) bool { return n.Spans != nil }

// networksInForce names the cluster networks that are stored or have containers.
func networksInForce(s desired.Snapshot) (names []string) {
	for _, n := range s.InForce() {
		if isCluster(n) {
			names = model.Union(names, n.Name)
		}
	}
	return names
}

// meshesInForce returns the meshes that the kernel should serve. If the node has lost its subnet in a
// cluster network that is still in force, that gets a closed mesh.
func meshesInForce(s desired.Snapshot) []topology.Mesh {
	all := slices.Clone(PartOf(s).Meshes)
	for _, n := range s.InForce() {
		if !isCluster(n) {
			continue
		}
		hasMesh := slices.ContainsFunc(all, func(m topology.Mesh) bool { return m.Network == n.Name })
		if !hasMesh {
			all = append(all, closedMesh(n))
		}
	}
	return all
}

// closedMesh returns a mesh with neither peers nor a tunnel, which keeps a network's ranges guarded
// and unreachable.
func closedMesh(n model.Network) topology.Mesh {
	m := topology.Membership{Network: n.Name, Cluster: topology.Cluster{Tunnel: topology.TunnelNever}}
	for _, span := range spansOf(n.Spans, n.PoolSubnets()) {
		m.Ranges = append(m.Ranges, topology.Range{Subnet: span.Whole, NodePrefix: span.Own.Bits()})
		m.Self.Subnets = append(m.Self.Subnets, span.Own)
	}
	return topology.Mesh{Membership: m, Incomplete: true}
}

// spansOf pairs each range with the node's subnet in it.
func spansOf(ranges, own []netip.Prefix) (spans []model.Span) {
	for _, whole := range ranges {
		if i := slices.IndexFunc(own, whole.Overlaps); i >= 0 {
			spans = append(spans, model.Span{Whole: whole, Own: own[i]})
		}
	}
	return spans
}

// Needs implements desired.Part. It has the links watched that lead to the peers, since one that is
// made anew has lost its routes.
func (p Part) Needs(desired.Snapshot) (needs desired.Needs) {
	for _, m := range p.Meshes {
		needs.Watched = model.Union(needs.Watched, overlay.Links(m.Membership)...)
	}
	return needs
}

// AddTo implements desired.Part. It adds the other nodes and their containers.
func (p Part) AddTo(directory *model.Directory, s desired.Snapshot) {
	var seen []string
	// Of the copies of a network, the stored one comes first. It has the node's present subnets.
	for _, n := range s.InForce() {
		if isCluster(n) && !slices.Contains(seen, n.Name) {
			seen = append(seen, n.Name)
			directory.Remote = append(directory.Remote, p.remoteOf(s, n))
		}
	}
	for _, m := range p.Meshes {
		isLost := !slices.Contains(seen, m.Network) && s.Network(m.Network) == nil
		if m.Self.Policy && isLost {
			lost := model.RemoteNetwork{Network: m.Network, Ranges: spansOf(m.Prefixes(), m.Self.Subnets), Lost: true}
			directory.Remote = append(directory.Remote, lost)
		}
	}
}

func (p Part) remoteOf(s desired.Snapshot, n model.Network) model.RemoteNetwork {
	remote := model.RemoteNetwork{Network: n.Name, Ranges: spansOf(n.Spans, n.PoolSubnets())}
	ports := map[netip.Prefix]topology.Ports{}
	var containers [][]model.Container
	for _, list := range p.Lists {
		if list.Network == n.Name {
			containers = append(containers, list.Containers)
			ports[list.Subnets[0]] = list.Ports
		}
	}
	remote.Containers = slices.Concat(containers...)

	m := p.Mesh(n.Name)
	if m == nil || m.Incomplete {
		remote.NodesUnknown = true
		return remote
	}
	remote.Told = m.ToldAddrs()
	if m.Self.Inside.IsValid() {
		// The host does not have the address in front of its NAT, so that is reached as another node is.
		outside := model.RemoteNode{Addrs: []netip.Addr{m.Self.Endpoint()}, Subnets: m.Self.Subnets}
		outside.PortAddrs = outside.Addrs
		outside.Ports = model.MappedPorts(ownPorts(s, m.Membership))
		remote.Nodes = append(remote.Nodes, outside)
	}
	shared := m.SharedAddrs()
	unaware := map[netip.Prefix]bool{}
	for _, subnet := range m.Awareness.Unaware {
		unaware[subnet] = true
	}
	for _, peer := range m.Peers {
		listed, hasList := ports[peer.Subnets[0]]
		if peer.Inside.IsValid() {
			listed = slices.Concat(listed, topology.Ports(peer.PortsAt(listed, peer.Endpoint())))
		}
		remote.Nodes = append(remote.Nodes, model.RemoteNode{
			Addrs:        peer.AllAddrs(),
			Subnets:      peer.Subnets,
			Ports:        model.MappedPorts(listed),
			PortAddrs:    m.PortAddrs(peer, shared),
			PortsUnknown: peer.IsRelease110(),
			Unlisted:     !hasList,
			Unaware:      unaware[peer.Subnets[0]],
		})
	}
	return remote
}
