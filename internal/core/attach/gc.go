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

	valid := listedInterfaces(p, cfg.Valid)
	recordedErr := removeRecorded(ctx, h, cfg.Name, valid)
	unrecordedErr := removeUnrecorded(ctx, h, p, valid)
	_, deadErr := heal.CollectNetwork(ctx, h, p.Network, heal.Limits{Keep: valid.has})
	delegatesErr := forwardGC(ctx, h, p, valid)
	return cnierr.Incomplete.Wrap(errors.Join(recordedErr, unrecordedErr, deadErr, delegatesErr))
}

// validList has the containers' interfaces that a GC must keep.
type validList []types.GCAttachment

func (l validList) has(owner ipam.Owner) bool {
	return slices.ContainsFunc(l, func(a types.GCAttachment) bool { return owner.Is(ipam.Owner(a)) })
}

// listedInterfaces returns the runtime's list, with the further interfaces that the conflist gives
// each container. The runtime does not know of those.
func listedInterfaces(p *plan.Plan, listed []types.GCAttachment) (valid validList) {
	for _, attachment := range listed {
		id := config.SafeID(attachment.ContainerID)
		valid = append(valid, types.GCAttachment{ContainerID: id, IfName: attachment.IfName})
		for _, link := range p.Links {
			if link.IfName != "" {
				valid = append(valid, types.GCAttachment{ContainerID: id, IfName: link.IfName})
			}
		}
	}
	return valid
}

// removeRecorded removes the network's records that are not in the list.
func removeRecorded(ctx context.Context, h *reconcile.Host, network string, valid validList) error {
	records, _, err := h.Store.All(ledger.Ready)
	for _, rec := range records {
		owner := ipam.Owner{ContainerID: rec.ContainerID, IfName: rec.IfName}
		if rec.Network.Name == network && !valid.has(owner) {
			err = errors.Join(err, detach.Evict(ctx, h, liveness.EndedByRuntime(rec)))
		}
	}
	return err
}

// removeUnrecorded sends a DEL for each running container that has a lease, no record
// and no place in the list. Dead ones are collected all at once instead.
func removeUnrecorded(ctx context.Context, h *reconcile.Host, p *plan.Plan, valid validList) (err error) {
	for _, link := range p.Links {
		if link.IPAM.LeaseDir == "" || link.IfName != "" {
			continue
		}
		leases, listErr := ipam.Dir(link.IPAM.LeaseDir).List(nil)
		err = errors.Join(err, listErr)
		scan := liveness.ScanNamespaces(ctx, liveness.Everything)
		for _, lease := range leases {
			running := len(scan.Users(lease.Addr)) > 0 && !scan.Adding(lease.ContainerID)
			if !running || lease.IfName == "" {
				continue
			}
			if valid.has(lease.Owner) || h.Store.Recorded(ipam.KeyOf(lease.Owner)) {
				continue
			}
			call := config.Call{Command: config.Del, ContainerID: config.SafeID(lease.ContainerID), IfName: lease.IfName, Path: p.Call.Path}
			err = errors.Join(err, Del(ctx, h, p.Config, nil, call))
		}
	}
	return err
}

// forwardGC passes the GC on to the delegates. They must also keep the containers that have been
// attached since the runtime made its list, and the host-side links.
func forwardGC(ctx context.Context, h *reconcile.Host, p *plan.Plan, valid validList) error {
	contents, err := h.Contents()
	if err != nil {
		return err
	}
	for _, rec := range slices.Concat(contents.Attachments, contents.Pending) {
		for _, iface := range rec.Interfaces {
			attachment := types.GCAttachment{ContainerID: rec.ContainerID, IfName: iface.Name}
			if rec.Network.Name == p.Network.Name && !slices.Contains(valid, attachment) {
				valid = append(valid, attachment)
			}
		}
	}
	for _, lease := range contents.HostLeases {
		if p.Network.HostLink(lease.Link.Name) != nil {
			valid = append(valid, types.GCAttachment{ContainerID: lease.Owner, IfName: lease.Link.Name})
		}
	}
	rec := p.Intent(model.NoSandbox, nil)
	return h.Plugins.Runner(rec, "").GC(ctx, stepsForGC(p, rec.Steps), valid)
}

// stepsForGC returns the plugins that get a GC. The stock interface plugins do not pass it on to
// their IPAM, so that is called in their place. host-local is left out, since GC has dealt with
// its leases already.
func stepsForGC(p *plan.Plan, all []chain.Step) (steps []chain.Step) {
	for _, step := range all {
		link := p.Link(step.IfName)
		isStockInterfacePlugin := link != nil && link.Type == step.Type && link.Stock()
		if isStockInterfacePlugin {
			if link.IPAM.Type == "" || link.IPAM.LeaseDir != "" {
				continue
			}
			step.Type = link.IPAM.Type
		}
		steps = append(steps, step)
	}
	return steps
}
