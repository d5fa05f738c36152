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

// Del removes an attachment. If the conflist is unusable, cfg is nil and cfgErr says why.
// That matters only if there is no record.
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
	// A full /run has no room for a lock file, and a DEL is what makes room.
	h.Tolerate("going on without the attachment's lock", err)

	rec, _, damage := detach.ReapAndLoad(h, key)
	if followsRefusedAdd(rec, cfg) {
		return nil
	}
	if rec == nil {
		h.Tolerate("removing the attachment by its conflist", damage)
		rec, err = inferForDel(ctx, h, cfg, cfgErr, call, damage != nil)
		if rec == nil {
			return err
		}
	}
	if cfg != nil && cfg.Builtin {
		rec.Steps = plan.WithoutServedSteps(rec)
	}
	rec.Path = pluginPath(call.Path, rec.Path)

	err = detach.Teardown(ctx, h, rec, call.Netns)
	if err == nil && cfg != nil {
		h.Tolerate("cannot change the backend", followBackend(ctx, h, cfg, call))
	}
	detach.Sweep(ctx, h, key)
	return cnierr.Incomplete.Wrap(err)
}

// followsRefusedAdd reports whether this DEL only cleans up after an ADD that was refused because
// rec attaches the container to another network under the same name. rec must then stay.
func followsRefusedAdd(rec *model.Attachment, cfg *config.Network) bool {
	if rec == nil || cfg == nil {
		return false
	}
	return slices.Contains(rec.Refused, cfg.Name) && liveness.Of(rec) != liveness.Gone
}

// pluginPath returns where a DEL looks for the delegates: in its own CNI_PATH, and then in the ADD's.
func pluginPath(ofDel, ofAdd []string) []string {
	path := slices.Clone(ofDel)
	for _, dir := range ofAdd {
		if !slices.Contains(ofDel, dir) {
			path = append(path, dir)
		}
	}
	return path
}

// inferForDel returns a record to tear down for an attachment that has none, or nil
// if the configuration is too broken to make one. ours says that we made it.
func inferForDel(ctx context.Context, h *reconcile.Host, cfg *config.Network, cfgErr error, call config.Call, ours bool,
) (*model.Attachment, error) {
	// A path that is missing, a plain file or the host's own leads to no container.
	netns, _ := sandbox.OfCall(call.Netns)
	defer netns.Close()
	if cfg != nil {
		return inferRecord(ctx, h.Store, h.Plan(ctx, cfg, call), netns, ours)
	}
	if ours || hasLink(netns, call.IfName) {
		return nil, cfgErr
	}
	h.Tolerate("nothing to remove", cfgErr) // no ADD can have succeeded with this conflist
	return nil, nil
}

func hasLink(netns *sandbox.Netns, name string) bool {
	if netns == nil {
		return false
	}
	link, _ := netns.Link(name)
	return link != nil
}

// followBackend replaces a stored network whose conflist now names the other backend,
// so that the old one's rules go with its last container.
func followBackend(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call) error {
	facts := h.PlanFacts(ctx, cfg.Name)
	stored := facts.Stored()
	if stored == nil || stored.Backend == plan.Backend(cfg, facts) {
		return nil
	}
	p := h.Plan(ctx, cfg, call)
	if p.Fault != nil {
		return p.Fault
	}
	_, err := h.Update(ctx, reconcile.PutNetwork{Network: p.Network})
	return err
}
