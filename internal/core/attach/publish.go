package attach

import (
	"context"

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
func Prepare(ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment) error {
	intent := rec.In(model.Adding)
	intent.Order = 0
	edit := reconcile.Edit{Network: &p.Network, Policies: plannedPolicy(p), Put: intent}
	if p.KeepsStored() {
		edit.Network = nil
	}
	_, err := h.Update(ctx, edit)
	return err
}

// Publish ends every ADD, whether it is new or adds to an attachment. It opens the
// ports, for which the runtime's ADD makes rec the newest, and delivers the result.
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
	if rec.Phase, rec.Order = model.Attached, ledger.Now(); p.Call.Reattach != nil {
		rec.Order = p.Call.Reattach.Order
	}
	edit, lift := secondEdit(h.Store, p, rec)
	out, err := h.Update(ctx, edit)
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
	if err := h.Store.Delete(ledger.Pending, rec.Key()); err != nil || !lift {
		return err
	}
	_, err = h.Update(ctx, reconcile.Edit{Access: &rec.Network})
	h.Tolerate("the network's earlier limits stay in force", err)
	return nil
}

// secondEdit returns the edit that publishes rec. lift says that its configuration
// admits more than the network will even then.
func secondEdit(store ledger.Store, p *plan.Plan, rec *model.Attachment) (edit reconcile.Edit, lift bool) {
	prepared := store.Has(ledger.Pending, rec.Key()) // a repeat has run no delegate
	edit = reconcile.Edit{Put: rec, PortsWritten: prepared && p.StockWritesPorts()}
	if !prepared {
		edit.Policies = plannedPolicy(p)
	}
	stored := store.Network(rec.Network.Name)
	if stored == nil {
		return edit, false
	}
	// Prepare withholds a subnet that has containers without a record.
	if whole := *stored; prepared && len(stored.Subnets) < len(p.Network.Subnets) {
		if whole.Subnets = p.Network.Subnets; whole.Revision() == p.Network.Revision() {
			edit.Network = &p.Network
		}
	}
	narrowed := rec.Network
	if narrowed.Access = stored.Access.NarrowedTo(rec.Network.Access); !narrowed.Access.Equal(stored.Access) {
		edit.Access = &narrowed
	}
	// If the access has changed since this ADD began, a later call has set it.
	outdated := p.Stored != nil && !p.Stored.Access.Equal(stored.Access)
	return edit, !outdated && !narrowed.Access.Equal(rec.Network.Access)
}
