package desired

import (
	"slices"

	"nomad-bridge-cni/internal/model"
)

// ClusterNetworks returns the names of those in force, sorted.
func (s Snapshot) ClusterNetworks() (names []string) {
	for _, n := range s.InForce() {
		if n.ClusterRanges != nil {
			names = union(names, n.Name)
		}
	}
	slices.Sort(names)
	return names
}

// Mesh returns that of a network, or nil.
func (s Snapshot) Mesh(network string) *model.Mesh {
	if i := slices.IndexFunc(s.Meshes, func(m model.Mesh) bool { return m.Network == network }); i >= 0 {
		return &s.Meshes[i]
	}
	return nil
}
