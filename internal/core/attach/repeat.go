package attach

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// isIntactRepeat reports whether this ADD repeats one that succeeded, and so needs
// neither the delegates nor the links that the conflist names.
func (a *addition) isIntactRepeat() bool {
	key := a.plan.Key()
	rec, _ := a.Store.Get(ledger.Ready, key)
	_, badRequest := a.plan.Config.Request(a.plan.Call.Args)
	return badRequest == nil && rec != nil && !a.Store.Has(ledger.Pending, key) && a.isIntact(rec)
}

func (a *addition) isIntact(rec *model.Attachment) bool {
	return rec.Sandbox.Is(a.netns.Sandbox) && sandbox.Verify(rec) == nil
}

// loadOrClean returns the attachment's record if it is intact. Otherwise it clears
// away whatever an earlier call left, and returns nil.
func (a *addition) loadOrClean(ctx context.Context) (*model.Attachment, error) {
	rec, unfinished, damage := detach.ReapAndLoad(a.Host, a.plan.Key())
	switch {
	case damage != nil:
		a.Log.Warn("rebuilding the attachment", "error", damage)
		inferred, err := inferRecord(ctx, a.Store, a.plan, a.netns, true)
		if err != nil {
			return nil, err
		}
		return nil, a.undoEarlier(ctx, inferred)
	case rec == nil:
		return nil, nil
	case unfinished || liveness.Of(rec) == liveness.Gone:
		return nil, a.undoEarlier(ctx, rec)
	case !rec.Sandbox.Is(a.netns.Sandbox):
		return nil, ipam.StillHeld(rec.ContainerID, rec.Advertised())
	case rec.Network.Name != a.plan.Network.Name:
		return nil, a.refuse(ctx, rec)
	case !a.isIntact(rec):
		return nil, a.undoEarlier(ctx, rec)
	default:
		return rec, nil
	}
}

// undoEarlier tears down what an earlier call made for this attachment, and notes its addresses
// so that the container may keep them.
func (a *addition) undoEarlier(ctx context.Context, rec *model.Attachment) error {
	a.prefer = append(a.prefer, rec.Addrs()...)
	err := detach.Teardown(ctx, a.Host, rec, a.plan.Call.Netns)
	if err != nil && a.Store.Has(ledger.Ready, rec.Key()) {
		return err
	}
	// What a delegate cannot undo need not stop a new ADD. If an interface is left, create refuses.
	a.Tolerate("cannot undo all of an earlier call", err)
	return nil
}

// refuse fails an ADD whose interface name already attaches the container to another network.
// The runtime will follow with a DEL that has the same key, so the record notes the refusal.
func (a *addition) refuse(ctx context.Context, rec *model.Attachment) error {
	network := a.plan.Network.Name
	if !slices.Contains(rec.Refused, network) {
		err := a.Annotate(ctx, rec.Key(), func(stored *model.Attachment) { stored.Refused = append(stored.Refused, network) })
		a.Tolerate("cannot note the refusal", err)
	}
	return cnierr.InterfaceExists.Errorf("%s already attaches this container to network %s; choose another CNI_IFNAME, or DEL that first",
		rec.IfName, rec.Network.Name)
}

// Repeat serves an ADD for an attachment that is intact. Its container may be
// running, so a failure leaves it attached.
func Repeat(ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment, watch flows.Watch, deliver Deliver) error {
	before := *rec
	p.Repeat(rec)
	identify(rec, p.Call)
	h.Tolerate("cannot restore leases", ipam.Repair(ctx, h.Store, rec.Network))
	err := Publish(ctx, h, p, rec, watch, deliver)
	if err == nil && !slices.Equal(before.Ports.Mappings, rec.Ports.Mappings) {
		h.Tolerate("cannot clear stale UDP flows", flows.Withdrawn(&before, rec.PortSets()))
	}
	return err
}

// identify gives a record the identity that an earlier runtime did not send. One that it has is
// never replaced.
func identify(rec *model.Attachment, call config.Call) (changed bool) {
	job := call.Args.Job()
	if !job.Identified() || rec.Job.Identified() {
		return false
	}
	rec.Job = job
	return true
}
