package cluster

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Update hands what the agent has learnt to a transaction: the mesh, or nil if that is unchanged, and
// the peers' lists of containers that have changed. The Outcome is nil if the ledger was not changed.
// If all is done but for a route or a tunnel, the error is a RoutesError.
func Update(ctx context.Context, h *reconcile.Host, mesh *topology.Mesh, lists []topology.PeerContainers) (*reconcile.Outcome, error) {
	var edits []reconcile.Edit
	if mesh != nil {
		edits = append(edits, PutMesh{Mesh: *mesh})
	}
	if len(lists) > 0 {
		edits = append(edits, PutLists{Lists: lists})
	}
	out, err := h.Update(ctx, edits...)
	if out == nil {
		return nil, err
	}
	// Every allocation in the cluster changes a list. They are synced after the host lock is free, so
	// that no ADD waits for the disk.
	if err := errors.Join(err, FilesIn(h.Store).SyncLists(lists)); err != nil {
		return out, err
	}
	if err := out.ErrIn(model.InFeatureLinks); err != nil {
		return out, RoutesError{err}
	}
	return out, nil
}

// RoutesError says that some peers may be out of reach, although the ledger and the tables know them all.
type RoutesError struct{ error }

func (e RoutesError) Unwrap() error { return e.error }

// PutMesh is the edit that replaces the node's membership of a cluster network, and its peers.
// Without Self.Subnets, it ends the membership.
type PutMesh struct{ Mesh topology.Mesh }

// ends reports whether the edit ends the membership.
func (e PutMesh) ends() bool { return len(e.Mesh.Self.Subnets) == 0 }

// Requires implements reconcile.Edit. A sample is enough if only the peers change, or what they have
// confirmed. To put the mesh that the ledger has already is to ask for a full comparison.
func (e PutMesh) Requires(store ledger.Store) reconcile.Requirements {
	if e.changesOnlyPeers(FilesIn(store)) {
		return reconcile.Requirements{Depth: reconcile.Sample}
	}
	return reconcile.Requirements{Depth: reconcile.Whole}
}

// changesOnlyPeers is false if a file is lost or damaged, since the kernel may then hold any peers.
func (e PutMesh) changesOnlyPeers(files Files) bool {
	membership, _ := files.Membership(e.Mesh.Network) // Load reports an error
	if membership == nil {
		return false
	}
	confirmed := *membership
	confirmed.Awareness = e.Mesh.Awareness
	if !reflect.DeepEqual(confirmed, e.Mesh.Membership) {
		return false
	}
	peers, err := files.Peers(e.Mesh.Network)
	stored := topology.Mesh{Membership: *membership, Peers: peers}
	areSound := err == nil && stored.Check() == nil && e.Mesh.Check() == nil
	return areSound && !reflect.DeepEqual(stored, e.Mesh)
}

// Apply implements reconcile.Edit.
func (e PutMesh) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	m := e.Mesh
	part := PartOf(s)
	part.neverJoined = false
	part.Meshes = slices.DeleteFunc(slices.Clone(part.Meshes), func(old topology.Mesh) bool { return old.Network == m.Network })
	if !e.ends() {
		part.Meshes = append(part.Meshes, m)
	}
	slices.SortFunc(part.Meshes, func(a, b topology.Mesh) int { return strings.Compare(a.Network, b.Network) })
	part.Lists = slices.DeleteFunc(slices.Clone(part.Lists), func(list topology.PeerContainers) bool {
		return list.Network == m.Network && m.AuthorOf(list) == nil
	})

	if stored := s.Network(m.Network); stored != nil && isCluster(*stored) && m.HasSubnetsOf(*stored) {
		s = s.WithNetwork(withRanges(*stored, m.Cluster))
	}

	// The gateway of a subnet that the node has given up must not stay on its bridge, so the network
	// is forgotten unless containers still use it.
	return s.WithPart(part).WithoutNetworks(func(n model.Network) bool {
		outdated := n.Name == m.Network && n.Spans != nil && !m.Matches(n)
		return outdated && !s.Uses(n.Name)
	})
}

// withRanges returns a network with the cluster's ranges. Once those are widened, its running containers
// must meet the nodes in the new part as they do the others.
func withRanges(n model.Network, c topology.Cluster) model.Network {
	n.Spans = c.Prefixes()
	n.Subnets = slices.Clone(n.Subnets)
	for i, subnet := range n.Subnets {
		if at := slices.IndexFunc(n.Spans, subnet.Prefix.Overlaps); at >= 0 {
			n.Subnets[i].Span = n.Spans[at]
		}
	}
	return n
}

// StoppedBy implements reconcile.Edit.
func (PutMesh) StoppedBy(f model.Failure) bool { return f.Area == model.InFeatureRules }

// PutLists is the edit that replaces the containers of some peers. It ignores the list of a node
// that is no peer, so it comes after any PutMesh.
type PutLists struct{ Lists []topology.PeerContainers }

// Requires implements reconcile.Edit.
func (PutLists) Requires(ledger.Store) reconcile.Requirements {
	return reconcile.Requirements{Depth: reconcile.Sample}
}

// Apply implements reconcile.Edit.
func (e PutLists) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	part := PartOf(s)
	part.Lists = slices.Clone(part.Lists)
	for _, list := range e.Lists {
		if m := part.Mesh(list.Network); m == nil || m.AuthorOf(list) == nil {
			continue
		}
		if old := part.listLike(list); old != nil {
			*old = list
		} else {
			part.Lists = append(part.Lists, list)
		}
	}
	return s.WithPart(part)
}

// StoppedBy implements reconcile.Edit.
func (PutLists) StoppedBy(f model.Failure) bool { return f.Area == model.InFeatureRules }

func listsIn(edits []reconcile.Edit) (lists []topology.PeerContainers) {
	for _, edit := range reconcile.EditsOf[PutLists](edits) {
		lists = append(lists, edit.Lists...)
	}
	return lists
}

// listLike returns the part's list of the same author as like, or nil.
func (p Part) listLike(like topology.PeerContainers) *topology.PeerContainers {
	for i := range p.Lists {
		list := &p.Lists[i]
		if list.Node == like.Node && list.Network == like.Network && slices.Equal(list.Subnets, like.Subnets) {
			return list
		}
	}
	return nil
}
