package cluster

import (
	"reflect"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// Store implements reconcile.Feature. Only the feature's own edits change its files. They are never
// taken back, even if the kernel refuses the change, since the other nodes go by the same facts.
func (Feature) Store(h *reconcile.Host, c reconcile.Change) error {
	before := PartOf(c.Before)
	after := PartOf(c.After)
	for _, edit := range reconcile.EditsOf[PutMesh](c.Edits) {
		if err := storeMesh(h, before.Mesh(edit.Mesh.Network), edit.Mesh); err != nil {
			return err
		}
	}
	files := FilesIn(h.Store)
	for _, list := range listsIn(c.Edits) {
		accepted := after.listLike(list) != nil
		if !accepted || reflect.DeepEqual(before.listLike(list), &list) {
			continue
		}
		if err := files.PutList(list); err != nil {
			return err
		}
	}
	return nil
}

// storeMesh replaces old, which may be nil, with m.
//
// It deletes the lists of nodes that are no peers twice. Before the change, that keeps a node that
// joins again from finding an outdated list of its own. After it, that removes those of peers that left.
func storeMesh(h *reconcile.Host, old *topology.Mesh, m topology.Mesh) error {
	files := FilesIn(h.Store)
	if old != nil && len(old.Peers) > 0 {
		if err := files.PruneLists(m.Network, old.Peers); err != nil {
			return err
		}
	}
	if err := files.PutMesh(m); err != nil {
		return err
	}
	h.Tolerate("cannot update the ledger", files.PruneLists(m.Network, m.Peers))
	return nil
}
