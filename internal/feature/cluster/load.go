package cluster

import (
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model/desired"
)

// Load implements reconcile.Feature. A file that cannot be used closes its network to other nodes,
// but fails no call.
func (Feature) Load(h *reconcile.Host, depth reconcile.Depth, edits []reconcile.Edit) (desired.Part, error) {
	l := loader{files: FilesIn(h.Store), depth: depth, edits: edits}
	names, joined, err := l.files.MeshNames()
	if !joined {
		return Part{neverJoined: true}, nil
	}
	l.meshErr = err
	l.Published = map[string]topology.Publication{}
	for _, network := range names {
		l.Published[network] = l.files.Publication(network)
		if m := l.mesh(network); m != nil {
			l.Meshes = append(l.Meshes, *m)
		}
	}
	// The fast path must know what the kernel holds, and a damaged file no longer tells.
	damaged := l.meshErr != nil || l.listsErr != nil
	if depth == reconcile.Sample && damaged {
		return l.Part, reconcile.ErrNoFastPath
	}
	h.Tolerate("other nodes are out of reach", l.meshErr)
	h.Tolerate("some containers of other nodes are unknown", l.listsErr)
	return l.Part, nil
}

// loader reads as many of the feature's files as a transaction needs.
type loader struct {
	Part
	files             Files
	depth             reconcile.Depth
	edits             []reconcile.Edit
	meshErr, listsErr error
}

// mesh reads a network's membership, and its peers and their lists as far as they are needed. It
// returns nil if the node is no member.
func (l *loader) mesh(network string) *topology.Mesh {
	membership, err := l.files.Membership(network)
	l.meshErr = errors.Join(l.meshErr, err)
	if membership == nil {
		return nil
	}
	m := &topology.Mesh{Membership: *membership}
	if l.depth == reconcile.Sample {
		l.sample(m)
		return m
	}
	l.readPeers(m)
	if l.depth >= reconcile.Whole && m.Policy {
		for _, peer := range m.Peers {
			l.readList(topology.PeerContainers{Network: network, Node: peer.ID, Subnets: peer.Subnets})
		}
	}
	return m
}

// sample reads the lists that the edits replace. A cluster may have thousands of peers, so it reads
// those only if it must.
func (l *loader) sample(m *topology.Mesh) {
	// One syncer has the routes of all networks, and deletes those that it is not given. So a change
	// of the peers in any network needs the peers of every network.
	routesChange := len(reconcile.EditsOf[PutMesh](l.edits)) > 0
	if routesChange {
		l.readPeers(m)
	}
	hasFirstList := false
	for _, list := range listsIn(l.edits) {
		// A peer that joins again may have an old list on disk, which the kernel lacks. That is skipped,
		// so that its new list is written in full.
		authorJoins := routesChange && !slices.ContainsFunc(m.Peers, list.IsOf)
		if list.Network != m.Network || authorJoins {
			continue
		}
		found := l.readList(list)
		hasFirstList = hasFirstList || !found
	}
	// Without a stored list, only the peers tell whether its author is one of them.
	if hasFirstList && !routesChange {
		l.readPeers(m)
	}
}

// readPeers leaves the mesh without peers if their file is damaged, or does not fit the membership.
func (l *loader) readPeers(m *topology.Mesh) {
	peers, err := l.files.Peers(m.Network)
	if err == nil {
		err = topology.Mesh{Membership: m.Membership, Peers: peers}.Check()
	}
	if err != nil {
		l.meshErr = errors.Join(l.meshErr, err)
		return
	}
	m.Peers = peers
}

// readList reads the stored list of the same author as like, and reports whether there is one.
func (l *loader) readList(like topology.PeerContainers) (found bool) {
	list, err := l.files.List(like)
	l.listsErr = errors.Join(l.listsErr, err)
	if list != nil {
		l.Lists = append(l.Lists, *list)
	}
	return list != nil
}
