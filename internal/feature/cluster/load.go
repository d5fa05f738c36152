package cluster

import (
	"errors"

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
		return Part{neverJoined: true, keys: l.files.Keys()}, nil
	}
	l.keys = l.files.Keys()
	l.meshErr = err
	for _, network := range names {
		if m := l.mesh(network); m != nil {
			l.Meshes = append(l.Meshes, *m)
		}
	}
	// The fast path must know what the kernel holds, and a damaged or lost file no longer tells.
	damaged := l.meshErr != nil || l.listsErr != nil || l.lacksList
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
	// lacksList means that a peer should have a stored list, and has none.
	lacksList bool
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
	if l.depth >= reconcile.Whole {
		for _, peer := range m.Peers {
			l.readList(network, peer)
		}
	}
	return m
}

// sample reads what the edits can change of a network: a cluster may have thousands of peers, and each of
// those a list. An ADD or a DEL needs none of them.
func (l *loader) sample(m *topology.Mesh) {
	lists := listsIn(l.edits)
	meshEdits := reconcile.EditsOf[PutMesh](l.edits)
	if len(lists) == 0 && len(meshEdits) == 0 {
		return
	}
	l.readPeers(m)

	// A peer that joins again may have an old list on disk, which the kernel lacks. It is not among the
	// stored peers, so that list is skipped, and its new one is written in full.
	var changed []topology.Node
	for _, list := range lists {
		if author := m.AuthorOf(list); author != nil {
			changed = append(changed, *author)
		}
	}
	for _, edit := range meshEdits {
		if edit.Mesh.Network == m.Network {
			changed = append(changed, topology.ChangedPeers(m.Peers, edit.Mesh.Peers)...)
		}
	}
	concerned := m.PeersConcernedBy(changed)
	for _, peer := range concerned {
		l.readList(m.Network, peer)
	}

	// One syncer has the routes of all networks, and deletes those that it is not given. So a change
	// of the peers in any network needs all peers of every network.
	if len(meshEdits) == 0 {
		m.Peers = concerned
	}
}

// readPeers leaves the mesh without peers if their file is lost or damaged, or does not fit the membership.
func (l *loader) readPeers(m *topology.Mesh) {
	peers, err := l.files.Peers(m.Network)
	if err == nil {
		err = topology.Mesh{Membership: m.Membership, Peers: peers}.Check()
	}
	if err != nil {
		l.meshErr = errors.Join(l.meshErr, err)
		m.Incomplete = true
		return
	}
	m.Peers = peers
}

// readList reads a peer's stored list, if it should have one.
func (l *loader) readList(network string, peer topology.Node) {
	if !peer.HasList() {
		return
	}
	list, err := l.files.ListOf(network, peer)
	l.listsErr = errors.Join(l.listsErr, err)
	if list == nil {
		l.lacksList = true
		return
	}
	l.Lists = append(l.Lists, *list)
}
