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

// Check repairs the host side of every attachment, and fails only if this
// container's own interface or address is wrong: Nomad answers a failure by
// destroying the network of a running allocation. cfg is as for Del.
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
		// If CHECK passed it, the runtime would start a container that the next call undoes.
		if rec, unfinished, _ := detach.Load(h, key); rec != nil && unfinished {
			return errors.Join(cnierr.ContainerBroken.Errorf("an ADD or DEL of %s was left unfinished; send ADD again", rec),
				detach.Teardown(ctx, h, rec, call.Netns))
		}
	}

	rec, damage := h.Store.Get(ledger.Ready, key)
	h.Tolerate("rebuilding the record", damage)
	var p *plan.Plan // set if the attachment is to be taken over
	if rec == nil {
		if err = cfgErr; cfg != nil {
			p = h.Plan(ctx, cfg, call)
			p.Spared, _ = SortListeners(h, p) // it runs already, so no port is refused
			rec, err = describeRunning(ctx, h.Store, p, netns, damage != nil)
		}
		// The conflist may be faulty, or describe more than the container was given.
		if err != nil && looksAttached(netns, call.IfName) && (cfg == nil || len(p.Names()) > 1) {
			h.Tolerate("cannot take over the attachment", err)
			return nil
		}
		if err != nil {
			return err
		}
	}
	if !rec.Sandbox.Is(netns.Sandbox) {
		return cnierr.ContainerBroken.Errorf("%s is not the network namespace that %s was attached in", call.Netns, rec)
	}
	if err := sandbox.Verify(rec); err != nil || lockErr != nil {
		h.Tolerate("the host side is not checked", lockErr)
		return err
	}

	detach.Sweep(ctx, h, key)
	if p != nil {
		h.Tolerate("cannot take over the attachment", enrol(ctx, h, p, rec, netns))
	}
	h.Tolerate("cannot bring the attachment in line with its conflist", followCall(ctx, h, cfg, call, rec))
	_, _, err = heal.RepairRunning(ctx, h)
	h.Tolerate("cannot repair the host side", err)
	// The driver's complaints are warnings, since the container's interface is in order.
	if err := h.Driver.Check(ctx, rec, call.Netns); err != nil {
		h.Log.Warn(cnierr.Message(err))
		h.Tolerate("cannot store a warning", h.Annotate(ctx, key, func(rec *model.Attachment) { rec.Warnf("%s", cnierr.Message(err)) }))
	}
	return nil
}

// followCall takes from a CHECK what is news: the job's identity, and what the features' keys say.
// cfg may be nil.
func followCall(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call, rec *model.Attachment) error {
	if learnt := identify(rec, call); learnt {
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

// looksAttached is all that can be checked with neither a record nor a conflist.
func looksAttached(netns *sandbox.Netns, ifName string) bool {
	link, _ := netns.Link(ifName)
	if link == nil || !link.Up {
		return false
	}
	addrs, _ := sandbox.Addrs(netns.Sandbox, link)
	return len(addrs) > 0
}
