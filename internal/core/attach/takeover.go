package attach

import (
	"context"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/result"
)

// describeRunning returns a whole record for a running attachment that has none, and changes
// nothing. The record counts as older than any other, and so takes no port from one.
func describeRunning(ctx context.Context, store ledger.Store, p *plan.Plan, netns *sandbox.Netns, ours bool) (*model.Attachment, error) {
	rec, err := inferRecord(ctx, store, p, netns, ours)
	if err != nil {
		return nil, err
	}
	for _, iface := range rec.Interfaces {
		if iface.Index == 0 || !rec.Sandbox.Is(netns.Sandbox) {
			return nil, cnierr.ContainerBroken.Errorf("%s has no interface %s of this network", rec, iface.Name)
		}
	}
	res, err := p.PrevResult()
	if res == nil && err == nil {
		res, err = result.Decode(rec.Result)
	}
	if err != nil {
		return nil, err
	}
	rec.Phase = model.Attached
	err = p.Complete(rec, netns, result.Merge(nil, res, p.Call.IfName, p.Call.Netns))
	return rec, cnierr.ContainerBroken.Wrap(err)
}

// takeOver stores a record that describeRunning has made. It stores no intent first, since a kill
// would then have the running container undone. A stored network stays as it is.
func takeOver(ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment, netns *sandbox.Netns) error {
	if len(p.Network.Links.HostLinks) > 0 {
		// A host-side link leases an address too, and must not be given the container's.
		if err := reserveAddrs(ctx, p, rec); err != nil {
			return err
		}
		if err := detach.AcquireHostLinks(ctx, h, p, rec); err != nil {
			return err
		}
		h.Tolerate("the container cannot reach the host", detach.RouteToHost(netns, rec))
	}
	edits := []reconcile.Edit{reconcile.PutRecord{Record: rec}}
	if h.Store.Network(p.Network.Name) == nil {
		edits = append(edits, reconcile.PutNetwork{Network: p.Network})
	}
	_, err := h.Update(ctx, edits...)
	return err
}

// reserveAddrs makes sure that each address of rec that host-local could give out has a lease.
func reserveAddrs(ctx context.Context, p *plan.Plan, rec *model.Attachment) error {
	for _, iface := range rec.Interfaces {
		planned := p.Link(iface.Name)
		if planned == nil || iface.LeaseDir == "" {
			continue
		}
		owner := ipam.Owner{ContainerID: rec.ContainerID, IfName: iface.Name}
		for _, addr := range iface.Addrs {
			if !planned.IPAM.CanLease(addr.Addr()) {
				continue
			}
			if _, err := ipam.Dir(iface.LeaseDir).Reserve(ctx, addr.Addr(), owner); err != nil {
				return err
			}
		}
	}
	return nil
}
