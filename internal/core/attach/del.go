package attach

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/lock"
)

// Del removes an attachment. cfg is nil if it is unusable, for the reason cfgErr;
// it matters only if there is no record.
func Del(ctx context.Context, h *reconcile.Host, cfg *config.Network, cfgErr error, call config.Call) error {
	key := model.KeyOf(call.ContainerID, call.IfName)
	if h.Helper != nil && h.Store.Recorded(key) {
		h.Helper.Start() // it loads while the ports are closed
	}
	unlock, err := h.Lock(ctx, key)
	if errors.Is(err, lock.ErrHeld) {
		return err
	}
	defer unlock()
	h.Tolerate("going on without the attachment's lock", err) // /run is full

	rec, _, damage := detach.Load(h, key)
	if rec != nil && cfg != nil && slices.Contains(rec.Refused, cfg.Name) && liveness.Of(rec) != liveness.Gone {
		return nil
	}
	if rec == nil {
		h.Tolerate("removing the attachment by its conflist", damage)
		if rec, err = inferForDel(ctx, h, cfg, cfgErr, call, damage != nil); rec == nil {
			return err
		}
	}
	if cfg != nil && cfg.Builtin {
		rec.Steps = plan.WithoutServedSteps(rec)
	}
	rec.Path = slices.Concat(call.Path, slices.DeleteFunc(slices.Clone(rec.Path), func(dir string) bool { return slices.Contains(call.Path, dir) }))
	err = detach.Teardown(ctx, h, rec, call.Netns)
	if err == nil && cfg != nil {
		h.Tolerate("cannot change the backend", followBackend(ctx, h, cfg, call))
	}
	detach.Sweep(ctx, h, key)
	return cnierr.Incomplete.Wrap(err)
}

// inferForDel returns a record to tear down for an attachment that has none, or nil
// if the configuration is too broken to make one. ours says that we made it.
func inferForDel(ctx context.Context, h *reconcile.Host, cfg *config.Network, cfgErr error, call config.Call, ours bool) (*model.Attachment, error) {
	// A path that is missing, a plain file or the host's own leads to no container.
	netns, _ := sandbox.OfCall(call.Netns)
	defer netns.Close()
	if cfg != nil {
		return inferRecord(ctx, h.Store, h.Plan(ctx, cfg, call), netns, ours)
	}
	if netns != nil {
		if link, _ := netns.Link(call.IfName); link != nil {
			return nil, cfgErr
		}
	}
	if ours {
		return nil, cfgErr
	}
	h.Tolerate("nothing to remove", cfgErr) // no ADD can have succeeded with it
	return nil, nil
}

// followBackend replaces a stored network whose conflist now names the other backend,
// so that the old one's rules go with its last container.
func followBackend(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call) error {
	host := h.PlanFacts(ctx, cfg.Name)
	if host.Stored() == nil || host.Stored().Backend == plan.Backend(cfg, host) {
		return nil
	}
	p := h.Plan(ctx, cfg, call)
	if p.Fault != nil {
		return p.Fault
	}
	_, err := h.Update(ctx, reconcile.PutNetwork{Network: p.Network})
	return err
}
