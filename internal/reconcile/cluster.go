package reconcile

import (
	"slices"

	"nomad-bridge-cni/internal/desired"
	"nomad-bridge-cni/internal/model"
)

// withMeshes returns s with the mesh of each cluster network in force. A host that has no
// such network is spared every look at the disk.
func (h *Host) withMeshes(s desired.Snapshot, edit Edit) desired.Snapshot {
	// The gateway of a subnet that the node has given up must not stay on its bridge.
	if m := edit.Mesh; m != nil {
		s = s.WithoutNetworks(func(n model.Network) bool {
			return n.Name == m.Network && n.ClusterRanges != nil && !m.Serves(n) && !s.Uses(n.Name)
		})
	}
	var meshes []model.Mesh
	for _, name := range s.ClusterNetworks() {
		m := s.Mesh(name)
		if edit.Mesh != nil && edit.Mesh.Network == name {
			m = edit.Mesh
		} else if m == nil {
			m = h.readMesh(name)
		}
		if m != nil && slices.ContainsFunc(s.InForce(), m.Serves) {
			meshes = append(meshes, *m)
		}
	}
	s.Meshes = meshes
	return s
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
