package reconcile

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/clustertable"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// meshes returns those on the disk. A host that has none pays one failed system call.
func (h *Host) meshes() (all []model.Mesh) {
	names, err := h.Store.MeshNames()
	h.Tolerate("other nodes are out of reach", err)
	for _, name := range names {
		if m := h.readMesh(name); m != nil {
			all = append(all, *m)
		}
	}
	return all
}

// withMesh returns s with the edit's mesh in the place of the stored one.
func (e Edit) withMesh(s desired.Snapshot) desired.Snapshot {
	m := e.Mesh
	if m == nil {
		return s
	}
	if s.Meshes = slices.DeleteFunc(slices.Clone(s.Meshes), func(old model.Mesh) bool { return old.Network == m.Network }); len(m.Self.Subnets) > 0 {
		s.Meshes = append(s.Meshes, *m)
	}
	// The gateway of a subnet that the node has given up must not stay on its bridge.
	return s.WithoutNetworks(func(n model.Network) bool {
		return n.Name == m.Network && n.Spans != nil && !m.Matches(n) && !s.Uses(n.Name)
	})
}

// storeJoins stores the edit's mesh if that only adds peers, and reports whether it has.
func (t *tx) storeJoins(stored *model.Mesh) bool {
	// With no peer their file may be damaged, and then what the kernel holds of them is unknown.
	if stored == nil || len(stored.Peers) == 0 || !t.Mesh.Extends(*stored) || t.Mesh.Check() != nil {
		return false
	}
	// A list that an earlier membership of a new peer has left is not in the kernel. All others are.
	err := errors.Join(t.Store.DeleteDigest(), t.Store.PruneRemotes(stored.Network, stored.Peers))
	return err == nil && t.Store.PutMesh(*t.Mesh) == nil
}

// admitJoins opens the tunnel to the new peers, and routes to them.
func (t *tx) admitJoins(ctx context.Context, before, after desired.Snapshot) error {
	t.Reached("adding only the new peers")
	stored := []model.Mesh{*before.Mesh(t.Mesh.Network)}
	_, commits, err := t.updateElements(ctx, clustertable.Of(stored), clustertable.Of([]model.Mesh{*t.Mesh}))
	if t.lastStamp = t.lastStamp.after(commits); err != nil {
		return err
	}
	return overlay.Syncer{}.Sync(desired.Of(after).Rules.Meshes).Err
}

// clustered reports whether the kernel should hold something of a cluster network, or may.
func (h *Host) clustered(want model.Rules) bool { return len(want.Meshes) > 0 || h.Store.Clustered() }

// syncOverlay runs one step of the comparison of tunnels and routes.
func (t *tx) syncOverlay(out *Outcome, sync syncers, step func(overlay.Syncer, []model.Mesh) overlay.Report) {
	// No tunnel is opened without the table that guards it.
	if t.clustered(out.State.Rules) && out.clusterErr == nil {
		report := step(overlay.Syncer{DryRun: !sync.mends}, out.State.Rules.Meshes)
		out.addDrift(report.Drift)
		out.overlayErr = errors.Join(out.overlayErr, report.Err)
	}
}

// overlayUnchanged is Unchanged for the tunnels and the routes to other nodes.
func (h *Host) overlayUnchanged(digest *ledger.Digest) bool {
	if len(digest.Links.Carriers) == 0 {
		return true
	}
	s, _ := h.readShared() // what cannot be read asks for nothing
	s.Meshes = h.meshes()
	want, look := desired.Of(s).Rules.Meshes, overlay.Syncer{DryRun: true}
	return len(look.Prune(want).Drift) == 0 && len(look.Sync(want).Drift) == 0
}

// readMesh returns nil if the node is no member. Files that cannot be used close that
// network to other nodes, and keep no call from its work.
func (h *Host) readMesh(network string) *model.Mesh {
	membership, err := h.Store.Membership(network)
	if h.Tolerate("other nodes are out of reach", err); membership == nil {
		return nil
	}
	m := &model.Mesh{Membership: *membership}
	if m.Peers, err = h.Store.Peers(network); err == nil {
		err = m.Check()
	}
	if h.Tolerate("other nodes are out of reach", err); err != nil {
		m.Peers = nil
	}
	return m
}
