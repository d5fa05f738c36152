package attach

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// Check repairs the host side of every attachment, and fails only if this container's own
// interface or address is wrong: Nomad answers a failure by destroying the network of a running
// allocation. If the conflist is unusable, cfg is nil and cfgErr says why.
func Check(ctx context.Context, h *reconcile.Host, cfg *config.Network, cfgErr error, call config.Call) error {
	netns, err := sandbox.OfCall(call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	key := model.KeyOf(call.ContainerID, call.IfName)
	unlock, lockErr := h.Lock(ctx, key)
	defer unlock()
	if lockErr == nil {
		if err := undoUnfinished(ctx, h, key, call.Netns); err != nil {
			return err
		}
	}

	rec, damage := h.Store.Get(ledger.Ready, key)
	h.Tolerate("rebuilding the record", damage)
	var takeover *plan.Plan // nil unless the attachment has no record
	if rec == nil {
		if cfg == nil {
			return tolerateIfAttached(h, netns, call.IfName, cfgErr)
		}
		takeover = h.Plan(ctx, cfg, call)
		takeover.Spared, _ = SortListeners(h, takeover) // it runs already, so no port is refused
		rec, err = describeRunning(ctx, h.Store, takeover, netns, damage != nil)
		if err != nil && len(takeover.Names()) > 1 {
			// The conflist may describe more interfaces than the container was given.
			return tolerateIfAttached(h, netns, call.IfName, err)
		}
		if err != nil {
			return err
		}
	}

	if !rec.Sandbox.Is(netns.Sandbox) {
		return cnierr.ContainerBroken.Errorf("%s is not the network namespace that %s was attached in", call.Netns, rec)
	}
	broken := sandbox.Verify(rec)
	h.Tolerate("the host side is not checked", lockErr)
	if broken != nil || lockErr != nil {
		return broken
	}

	// The container is in order, so nothing from here on fails the call.
	detach.Sweep(ctx, h, key)
	if takeover != nil {
		h.Tolerate("cannot take over the attachment", takeOver(ctx, h, takeover, rec, netns))
	}
	h.Tolerate("cannot bring the attachment in line with its conflist", followCall(ctx, h, cfg, call, rec))
	h.Tolerate("cannot repair the host side", repairInTurn(ctx, h, key))
	checkDriver(ctx, h, rec, call.Netns)
	return nil
}

// repairInTurn repairs the host, unless another CHECK has done so from start to end while this one waited.
//
// A Nomad that restarts sends a CHECK for each allocation at once. They queue here, and not for the host
// lock, so they share a few repairs, and an ADD waits for one at most.
func repairInTurn(ctx context.Context, h *reconcile.Host, key model.Key) error {
	asked := ledger.Now()
	turn, err := h.LockChecks(ctx)
	if err != nil {
		return err
	}
	defer turn.Release()

	// Another call cannot run a delegate for this attachment, since this one has its lock.
	rec, _ := h.Store.Get(ledger.Ready, key)
	needsDelegate := rec != nil && rec.RulesLost
	if h.Store.Checked() > asked && !needsDelegate {
		return nil
	}

	began := ledger.Now()
	out, _, err := heal.RepairRunning(ctx, h)
	if err != nil || out.Err() != nil {
		return err // The transaction has logged the other.
	}
	return h.Store.PutChecked(began)
}

// undoUnfinished tears down an attachment that a killed call has left half made, and then fails.
// If CHECK passed it, the runtime would start a container that the next call undoes.
func undoUnfinished(ctx context.Context, h *reconcile.Host, key model.Key, netnsPath string) error {
	rec, unfinished, _ := detach.ReapAndLoad(h, key)
	if rec == nil || !unfinished {
		return nil
	}
	failure := cnierr.ContainerBroken.Errorf("an ADD or DEL of %s was left unfinished; send ADD again", rec)
	return errors.Join(failure, detach.Teardown(ctx, h, rec, netnsPath))
}

// tolerateIfAttached is the verdict on a container that has no record and cannot be given one,
// for the reason cause. It passes if the interface is up and has an address.
func tolerateIfAttached(h *reconcile.Host, netns *sandbox.Netns, ifName string, cause error) error {
	link, _ := netns.Link(ifName)
	if link == nil || !link.Up {
		return cause
	}
	addrs, _ := sandbox.Addrs(netns.Sandbox, link)
	if len(addrs) == 0 {
		return cause
	}
	h.Tolerate("cannot take over the attachment", cause)
	return nil
}

// followCall takes over what a CHECK tells that the ledger lacks: the job's identity, and what the
// features' keys say. cfg may be nil.
func followCall(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call, rec *model.Attachment) error {
	learnt := identify(rec, call)
	if learnt {
		if _, err := h.Update(ctx, reconcile.PutRecord{Record: rec}); err != nil {
			return err
		}
	}
	if cfg == nil || cfg.Name != rec.Network.Name {
		return nil
	}
	edits := h.FeatureEdits(reconcile.OnCheck, cfg, call)
	if len(edits) == 0 {
		return nil
	}
	if fault := h.Plan(ctx, cfg, call).Fault; fault != nil {
		return fault
	}
	_, err := h.Update(ctx, edits...)
	return err
}

// checkDriver passes the CHECK on to the delegates. Their complaints become warnings in the log
// and in the record.
func checkDriver(ctx context.Context, h *reconcile.Host, rec *model.Attachment, netnsPath string) {
	err := h.Driver.Check(ctx, rec, netnsPath)
	if err == nil {
		return
	}
	complaint := cnierr.Message(err)
	h.Log.Warn(complaint)
	err = h.Annotate(ctx, rec.Key(), func(stored *model.Attachment) { stored.Warnf("%s", complaint) })
	h.Tolerate("cannot store a warning", err)
}
