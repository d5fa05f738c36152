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

// hostAddrDuty makes steady UDP senders follow an address that the host has gained or lost.
// It takes no lock, and goes on while repairs are backing off.
func (a *agent) hostAddrDuty(changes <-chan struct{}) duty.Duty {
	return func(ctx context.Context) error {
		pace.Runner{Wake: changes}.Run(ctx, func(changed bool) pace.Next {
			if !changed {
				return pace.Next{}
			}
			start := time.Now()
			a.work(ctx, "deletion of stale flows", repairTime, func(_ context.Context, h *reconcile.Host) {
				a.warn("cannot clear stale UDP flows", followHostAddrs(h.Store))
			})
			// Addresses that keep changing get at most half of a processor.
			return pace.Next{NotBefore: time.Now().Add(time.Since(start))}
		})
		return nil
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
