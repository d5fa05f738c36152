package attach

import (
	"context"
	"errors"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
)

// GC removes the network's attachments that are not in the runtime's list. Without
// a list it removes only those that are provably dead.
func GC(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call) error {
	if err := h.Store.Create(); err != nil {
		return err
	}
	detach.Sweep(ctx, h, "")
	p := h.Plan(ctx, cfg, call)
	if cfg.Valid == nil {
		_, err := heal.CollectNetwork(ctx, h, p.Network, heal.Limits{})
		return cnierr.Incomplete.Wrap(err)
	}

	var valid []types.GCAttachment
	for _, a := range cfg.Valid {
		valid = append(valid, types.GCAttachment{ContainerID: config.SafeID(a.ContainerID), IfName: a.IfName})
		for _, l := range p.Links {
			if l.IfName != "" { // the runtime does not know of these
				valid = append(valid, types.GCAttachment{ContainerID: config.SafeID(a.ContainerID), IfName: l.IfName})
			}
		}
	}
	listed := func(owner ipam.Owner) bool {
		return slices.ContainsFunc(valid, func(a types.GCAttachment) bool { return owner.Is(ipam.Owner(a)) })
	}
	records, _, err := h.Store.All(ledger.Ready)
	for _, rec := range records {
		if rec.Network.Name == cfg.Name && !listed(ipam.Owner{ContainerID: rec.ContainerID, IfName: rec.IfName}) {
			err = errors.Join(err, detach.Evict(ctx, h, liveness.EndedByRuntime(rec)))
		}
	}
	err = errors.Join(err, removeUnlisted(ctx, h, p, listed))
	_, collectErr := heal.CollectNetwork(ctx, h, p.Network, heal.Limits{Keep: listed})
	return cnierr.Incomplete.Wrap(errors.Join(err, collectErr, forwardGC(ctx, h, p, valid)))
}

// removeUnlisted sends a DEL for each running container that has a lease, no record
// and no place in the runtime's list. Dead ones are collected all at once instead.
func removeUnlisted(ctx context.Context, h *reconcile.Host, p *plan.Plan, listed func(ipam.Owner) bool) (err error) {
	for _, l := range p.Links {
		if l.IPAM.LeaseDir == "" || l.IfName != "" {
			continue
		}
		leases, listErr := ipam.Dir(l.IPAM.LeaseDir).List(nil)
		err = errors.Join(err, listErr)
		scan := liveness.ScanNamespaces(ctx, liveness.Everything)
		for _, held := range leases {
			running := len(scan.Users(held.Addr)) > 0 && !scan.Adding(held.ContainerID)
			if running && held.IfName != "" && !listed(held.Owner) && !h.Store.Recorded(ipam.KeyOf(held.Owner)) {
				call := config.Call{Command: config.Del, ContainerID: config.SafeID(held.ContainerID), IfName: held.IfName, Path: p.Call.Path}
				err = errors.Join(err, Del(ctx, h, p.Config, nil, call))
			}
		}
	}
	return err
}

// forwardGC passes GC on. Interface plugins do not relay it, so IPAM is called
// directly, except host-local, whose leases are already dealt with.
func forwardGC(ctx context.Context, h *reconcile.Host, p *plan.Plan, valid []types.GCAttachment) error {
	contents, err := h.Contents()
	if err != nil {
		return err
	}
	for _, rec := range slices.Concat(contents.Attachments, contents.Pending) {
		for _, iface := range rec.Interfaces {
			a := types.GCAttachment{ContainerID: rec.ContainerID, IfName: iface.Name}
			if rec.Network.Name == p.Network.Name && !slices.Contains(valid, a) {
				valid = append(valid, a) // attached since the runtime made its list
			}
		}
	}
	for _, host := range contents.HostLeases {
		if p.Network.HostLink(host.Link.Name) != nil {
			valid = append(valid, types.GCAttachment{ContainerID: host.Owner, IfName: host.Link.Name})
		}
	}
	rec := p.Intent(model.NoSandbox, nil)
	var steps []chain.Step
	for _, step := range rec.Steps {
		if l := p.Link(step.IfName); l != nil && l.Type == step.Type && l.Stock() {
			if step.Type = l.IPAM.Type; step.Type == "" || l.IPAM.LeaseDir != "" {
				continue
			}
		}
		steps = append(steps, step)
	}
	return h.Plugins.Runner(rec, "").GC(ctx, steps, valid)
}
