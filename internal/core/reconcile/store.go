package reconcile

import (
	"errors"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// store writes a change to the ledger's files.
func (t *transaction) store(c Change) error {
	// A disowned network's files are deleted only after its rules. Otherwise those would be kept, like
	// the rules of a container whose record is lost.
	if len(c.After.Disowned) == 0 {
		if err := t.deleteFiles(c); err != nil {
			return err
		}
	}
	if err := t.storeFeatures(c); err != nil {
		return err
	}
	if err := t.Store.PutNotes(c.Before.Notes, c.After.Notes); err != nil {
		return err
	}
	// The networks come after their containers' copies, so that a failure leaves the access as it was.
	if err := t.storeReadyRecords(c); err != nil {
		return err
	}
	if err := t.storeNetworks(c); err != nil {
		return err
	}
	return t.storePendingRecord()
}

// removesOnly reports whether the transaction is that of a DEL, which must work with /run full.
func (t *transaction) removesOnly() bool {
	rec := RecordPut(t.edits)
	return rec != nil && rec.Phase == model.Removing
}

func (t *transaction) storeFeatures(c Change) error {
	for _, feature := range t.Features {
		err := feature.Store(t.Host, c)
		if err != nil && !t.removesOnly() {
			return err
		}
		t.Tolerate("cannot update the ledger", err)
	}
	return nil
}

// storeReadyRecords writes the running records that an edit has replaced. It knows them by their
// pointers, since no edit changes a record of the snapshot in place.
func (t *transaction) storeReadyRecords(c Change) error {
	for _, rec := range c.After.In(model.Attached) {
		if slices.Contains(c.Before.Attachments, rec) {
			continue
		}
		if err := t.Store.Put(rec); err != nil {
			return err
		}
	}
	return nil
}

// storeNetworks writes the networks and host-side links that are new or have changed. It fails
// only if an edit has asked for one. Otherwise the transaction merely tidies, and goes on.
func (t *transaction) storeNetworks(c Change) (err error) {
	for _, n := range c.After.Networks {
		old := c.Before.Network(n.Name)
		if old == nil || !old.Access.Equal(n.Access) || !old.SameRevision(n) {
			err = errors.Join(err, t.Store.PutNetwork(n))
		}
	}
	for _, l := range c.After.HostLeases {
		if !slices.ContainsFunc(c.Before.HostLeases, func(old model.HostLease) bool { return reflect.DeepEqual(old, l) }) {
			err = errors.Join(err, t.Store.PutHostLease(l))
		}
	}
	releases := slices.ContainsFunc(EditsOf[PutHostLease](t.edits), func(e PutHostLease) bool { return e.Lease.Releasing })
	if t.AllOrNothing && !releases {
		return err
	}
	t.Tolerate("cannot update the ledger", err)
	return nil
}

// storePendingRecord writes the record of an ADD or DEL that begins.
func (t *transaction) storePendingRecord() error {
	rec := RecordPut(t.edits)
	if rec == nil || rec.Phase == model.Attached {
		return nil
	}
	err := t.Store.Put(rec)
	if rec.Phase != model.Removing {
		return err
	}
	// With /run full a DEL cannot note that it has begun, and a kill would go unnoticed. But the
	// job gets done, which matters more.
	if err != nil {
		t.Tolerate("cannot note the removal", errors.Join(err, t.Store.BeginRemoval(rec.Key())))
	}
	return t.Store.Delete(ledger.Ready, rec.Key())
}

// deleteDisowned deletes the files of disowned networks and of their containers, once their rules are gone.
func (t *transaction) deleteDisowned(c Change) (err error) {
	if len(c.After.Disowned) == 0 {
		return nil
	}
	for _, rec := range c.Before.In(model.Attached) {
		if !slices.Contains(c.After.Attachments, rec) {
			err = errors.Join(err, t.Store.Delete(ledger.Ready, rec.Key()))
		}
	}
	return errors.Join(err, t.deleteFiles(c))
}

// deleteFiles deletes the networks and host-side links that the change has dropped, and the
// damaged records that it discards.
func (t *transaction) deleteFiles(c Change) (err error) {
	for _, edit := range EditsOf[DiscardDamaged](c.Edits) {
		err = errors.Join(err, t.Store.DeleteDamaged(ledger.Ready, edit.Key), t.Store.DeleteDamaged(ledger.Pending, edit.Key))
	}
	for _, l := range c.Before.HostLeases {
		if !slices.ContainsFunc(c.After.HostLeases, func(kept model.HostLease) bool { return kept.Link.Name == l.Link.Name }) {
			err = errors.Join(err, t.Store.DeleteHostLease(l.Link.Name))
		}
	}
	for _, n := range c.Before.Networks {
		if c.After.Network(n.Name) == nil {
			err = errors.Join(err, t.Store.DeleteNetwork(n.Name))
		}
	}
	return err
}
