package attach

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/result"
)

// Prepare is an ADD's first transaction. It mends what has drifted, creates what the
// delegates would otherwise race to create, and writes down the intent, by which the
// next call undoes the attachment if this one is killed.
func Prepare(ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment) (*reconcile.Outcome, error) {
	intent := rec.In(model.Adding)
	intent.Order = 0
	edits := []reconcile.Edit{reconcile.PutRecord{Record: intent}}
	if !p.KeepsStored() {
		edits = append(edits, reconcile.PutNetwork{Network: p.Network})
	}
	edits = append(edits, h.FeatureEdits(reconcile.OnAdd, p.Config, p.Call)...)
	return h.Update(ctx, edits...)
}

// Publish is an ADD's second transaction, and ends every ADD, new or repeated. It opens the ports
// and delivers the result. Where several containers map one port, rec now counts as the newest,
// unless it is only being attached again after a restart of Docker.
//
// New limits on access come into force with the ports. Old ones are lifted only once
// the result is delivered, so that an ADD that fails lets nobody in.
func Publish(ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment, watch flows.Watch, deliver Deliver) error {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return err
	}
	for _, text := range rec.Warnings {
		h.Log.Warn(text)
	}
	rec.Phase = model.Attached
	rec.Order = ledger.Now()
	if p.Call.Reattach != nil {
		rec.Order = p.Call.Reattach.Order
	}
	edits, widens := publishingEdits(h, p, rec)
	out, err := h.Update(ctx, edits...)
	if err != nil {
		return err
	}
	h.Reached("published")
	h.Tolerate("cannot clear stale UDP flows", watch.Published(rec, out.State.Rules.PortSets))
	h.Reached("flows cleared")
	// A runtime that has given up expects nothing to remain.
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if err := deliver(result.Advertise(res, rec.Advertise)); err != nil {
		return err
	}
	// The next call would undo an attachment whose intent is left, so the ADD must fail even now.
	if err := h.Store.Delete(ledger.Pending, rec.Key()); err != nil {
		return err
	}
	if widens {
		_, err := h.Update(ctx, reconcile.SetAccess{Network: rec.Network})
		h.Tolerate("the network's earlier limits stay in force", err)
	}
	return nil
}

// publishingEdits returns the edits that publish rec. widens reports that this ADD's conflist admits
// more clients than the network does after them. That takes effect only once the result is delivered.
func publishingEdits(h *reconcile.Host, p *plan.Plan, rec *model.Attachment) (edits []reconcile.Edit, widens bool) {
	prepared := h.Store.Has(ledger.Pending, rec.Key()) // a repeated ADD has had no first transaction
	edits = append(edits, reconcile.PutRecord{
		Record:       rec,
		PortsWritten: prepared && p.StockWritesPorts(),
		JustBuilt:    prepared && allBuiltin(rec),
	})
	if !prepared {
		edits = append(edits, h.FeatureEdits(reconcile.OnAdd, p.Config, p.Call)...)
	}
	stored := h.Store.Network(rec.Network.Name)
	if stored == nil {
		return edits, false
	}
	if prepared && lacksOnlySubnets(*stored, p.Network) {
		edits = append(edits, reconcile.PutNetwork{Network: p.Network})
	}

	narrowed := rec.Network
	narrowed.Access = stored.Access.NarrowedTo(rec.Network.Access)
	if !narrowed.Access.Equal(stored.Access) {
		edits = append(edits, reconcile.SetAccess{Network: narrowed})
	}
	// If the access has changed since this ADD began, a later call has set it.
	outdated := p.Stored != nil && !p.Stored.Access.Equal(stored.Access)
	return edits, !outdated && !narrowed.Access.Equal(rec.Network.Access)
}

// allBuiltin reports whether the builtin driver makes all of an attachment, with no delegate.
func allBuiltin(rec *model.Attachment) bool {
	byDelegate := func(iface model.Interface) bool { return iface.Builtin == nil }
	return len(rec.Steps) == 0 && len(rec.Interfaces) > 0 && !slices.ContainsFunc(rec.Interfaces, byDelegate)
}

// lacksOnlySubnets reports whether stored is the planned network with some subnets left out, as the
// first transaction leaves out those that have containers without a record.
func lacksOnlySubnets(stored, planned model.Network) bool {
	if len(stored.Subnets) >= len(planned.Subnets) {
		return false
	}
	stored.Subnets = planned.Subnets
	return stored.SameRevision(planned)
}
