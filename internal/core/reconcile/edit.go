package reconcile

import (
	"net/netip"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Edit is one change of the ledger. The core's own are in edits.go, and a feature may define more.
type Edit interface {
	// Requires says what the transaction must do for this edit. It is called once, under the host
	// lock, so it is also the place for a last look at a file.
	Requires(store ledger.Store) Requirements
	// Apply returns the ledger's contents after the edit. It does no I/O, and leaves s as it is.
	Apply(s desired.Snapshot, unrecorded model.Unrecorded) desired.Snapshot
	// StoppedBy reports whether a failure keeps the edit from taking effect on the host.
	StoppedBy(f model.Failure) bool
}

// Requirements are what an edit asks of its transaction.
type Requirements struct {
	Depth Depth
	// Keys and Addrs select the records that a sample must include.
	Keys  []model.Key
	Addrs []netip.Addr
	// AllOrNothing has the ledger put back as it was if the host does not follow.
	AllOrNothing bool
}

// Depth is how much of the ledger and the host is read. Each includes those before it.
type Depth int

// The depths.
const (
	// RecordsOnly reads the records that an edit names, and leaves the host alone.
	RecordsOnly Depth = iota
	// Sample reads what the fast path needs. If that is closed, the transaction goes on to Whole.
	Sample
	// Local reads every record, but not what the features know of other hosts' containers.
	Local
	// Whole reads all of the ledger, and compares every rule and shared link.
	Whole
	// Thorough also compares each container's veth and routes, and reads the operator's files.
	Thorough
)

// requirementsOf returns what the edits ask together. With no edit, the whole host is compared.
func requirementsOf(store ledger.Store, edits []Edit) (all Requirements) {
	if len(edits) == 0 {
		return Requirements{Depth: Whole}
	}
	for _, edit := range edits {
		one := edit.Requires(store)
		all.Depth = max(all.Depth, one.Depth)
		all.Keys = model.Union(all.Keys, one.Keys...)
		all.Addrs = append(all.Addrs, one.Addrs...)
		all.AllOrNothing = all.AllOrNothing || one.AllOrNothing
	}
	return all
}

// EditsOf returns those of the edits that have the type E.
func EditsOf[E Edit](edits []Edit) (found []E) {
	for _, edit := range edits {
		if typed, ok := edit.(E); ok {
			found = append(found, typed)
		}
	}
	return found
}

// RecordPut returns the record that the edits store, or nil. A transaction stores at most one.
func RecordPut(edits []Edit) *model.Attachment {
	for _, edit := range EditsOf[PutRecord](edits) {
		return edit.Record
	}
	return nil
}

// ChangedNetworks returns the networks that the edits store, and that are new or differ in more
// than their access.
func (c Change) ChangedNetworks() (changed []model.Network) {
	for _, edit := range EditsOf[PutNetwork](c.Edits) {
		if !edit.isStoredIn(c.Before) {
			changed = append(changed, edit.Network)
		}
	}
	return changed
}
