package reconcile

import (
	"errors"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// storeNew writes the files that are new or have changed. The networks come after
// their containers' copies, so that a failure leaves the access as it was.
func (t *tx) storeNew(before, after desired.Snapshot) error {
	if t.Mesh != nil {
		if err := t.Store.PutMesh(*t.Mesh); err != nil {
			return err
		}
		var publishers []model.Node
		if t.Mesh.Policy {
			publishers = t.Mesh.Peers
		}
		t.Tolerate("cannot update the ledger", t.Store.PruneRemotes(t.Mesh.Network, publishers))
	}
	if _, err := t.storeRemote(); err != nil {
		return err
	}
	if err := t.storeDomains(before, after); err != nil && (t.Put == nil || t.Put.Phase != model.Removing) {
		return err
	}
	for _, rec := range after.In(model.Attached) {
		if !slices.Contains(before.Attachments, rec) {
			if err := t.Store.Put(rec); err != nil {
				return err
			}
		}
	}
	var err error
	for _, n := range after.Networks {
		if old := before.Network(n.Name); old == nil || !old.Access.Equal(n.Access) || old.Revision() != n.Revision() {
			err = errors.Join(err, t.Store.PutNetwork(n))
		}
	}
	for _, l := range after.HostLeases {
		if !slices.ContainsFunc(before.HostLeases, func(old model.HostLease) bool { return reflect.DeepEqual(old, l) }) {
			err = errors.Join(err, t.Store.PutHostLease(l))
		}
	}
	if t.Network == nil && t.Access == nil && (t.HostLease == nil || t.HostLease.Releasing) {
		t.Tolerate("cannot update the ledger", err) // a removal must work with /run full
		err = nil
	}
	if err == nil && t.Put != nil && t.Put.Phase != model.Attached {
		err = t.storeRecord(t.Put)
	}
	return err
}

// deleteOld deletes the files that after has no more.
func (t *tx) deleteOld(before, after desired.Snapshot) (err error) {
	for _, rec := range before.In(model.Attached) {
		if t.Disown != nil && t.Disown(rec.Network) {
			err = errors.Join(err, t.Store.Delete(ledger.Ready, rec.Key()))
		}
	}
	if t.Discard != "" {
		err = errors.Join(err, t.Store.DeleteDamaged(ledger.Ready, t.Discard), t.Store.DeleteDamaged(ledger.Pending, t.Discard))
	}
	for _, l := range before.HostLeases {
		if !slices.ContainsFunc(after.HostLeases, func(kept model.HostLease) bool { return kept.Link.Name == l.Link.Name }) {
			err = errors.Join(err, t.Store.DeleteHostLease(l.Link.Name))
		}
	}
	for _, d := range before.Domains {
		if !slices.ContainsFunc(after.Domains, func(kept model.StoredDomain) bool { return kept.File == d.File }) {
			err = errors.Join(err, t.Store.DeleteDomain(d.File))
		}
	}
	for _, n := range before.Networks {
		if after.Network(n.Name) == nil {
			err = errors.Join(err, t.Store.DeleteNetwork(n.Name))
		}
	}
	return err
}

// storeRecord moves a record to the folder of its phase.
func (h *Host) storeRecord(rec *model.Attachment) error {
	err := h.Store.Put(rec)
	if rec.Phase != model.Removing {
		return err
	}
	// A DEL must work with /run full. Without the note a kill goes unnoticed, but
	// the job gets done, which matters more.
	if err != nil {
		h.Tolerate("cannot note the removal", errors.Join(err, h.Store.BeginRemoval(rec.Key())))
	}
	return h.Store.Delete(ledger.Ready, rec.Key())
}
