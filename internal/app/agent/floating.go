package agent

import (
	"context"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// hostAddrFollower returns the duty that makes steady UDP senders follow an address that
// the host has gained or lost. It takes no lock, and goes on while repairs are backing off.
func (a *agent) hostAddrFollower(changed <-chan struct{}) duty.Duty {
	return func(ctx context.Context) error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-changed:
			}
			start := time.Now()
			a.work(ctx, "deletion of stale flows", repairTime, func(_ context.Context, h *reconcile.Host) {
				a.warn("cannot clear stale UDP flows", followHostAddrs(h.Store))
			})
			// Addresses that keep changing get at most half of a processor.
			pace.Sleep(ctx, time.Since(start))
		}
	}
}

func followHostAddrs(store ledger.Store) error {
	// The kernel announces a change of addresses before it has finished it. It answers a
	// question about a link only afterwards.
	if _, err := rtnl.Host.LinkNamed("lo"); err != nil {
		return err
	}
	records, _, err := store.All(ledger.Ready)
	if err != nil {
		return err
	}
	var sets []model.PortSet
	for _, rec := range records {
		sets = append(sets, rec.PortSets()...)
	}
	return flows.FollowHostAddrs(sets)
}
