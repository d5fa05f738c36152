package heal

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
)

// collectDeadOwners collects the things that name their owner: records, leases and stock rules.
func (c *collector) collectDeadOwners(ctx context.Context) {
	c.collectAttachments(ctx)
	for _, p := range c.pools {
		c.collectLeases(ctx, p)
	}
	c.collectStockRules(ctx)
}

func newJudge(h *reconcile.Host) *liveness.Judge {
	return liveness.NewJudge(h.Docker, h.DockerIsGuessed)
}

// collectAttachments collects the records whose containers are gone for good.
func (c *collector) collectAttachments(ctx context.Context) {
	judge := newJudge(c.Host)
	for _, rec := range c.contents.In(model.Dead) {
		if c.Most > 0 && len(c.found) >= c.Most {
			return
		}
		if !c.covers(rec.Network.Name, ipam.Owner{ContainerID: rec.ContainerID, IfName: rec.IfName}) {
			continue
		}
		proof, err := judge.ProveGone(ctx, rec)
		if err != nil {
			continue
		}
		evict := func() error { return detach.Evict(ctx, c.Host, proof) }
		c.collect(evict, Leftover{LeftAttachment, rec.Network.Name, rec.ContainerID, rec.Addrs()})
	}
}

// collectLeases collects the leases that have no record, and whose owners are gone.
func (c *collector) collectLeases(ctx context.Context, p pool) {
	var dead []ipam.Lease
	var found []Leftover
	for _, l := range p.leases {
		if !c.covers(p.network, l.Owner) || c.recorded(p.network, l.ContainerID, l.Addr) {
			continue
		}
		if ipam.JudgeLease(c.Store, c.scan, l) == liveness.Gone {
			dead = append(dead, l)
			found = append(found, Leftover{LeftLease, p.network, l.ContainerID, []netip.Addr{l.Addr}})
		}
	}
	c.collect(func() error { return freeLeases(ctx, c.Host, p.network, p.dir, dead) }, found...)
}

// freeLeases removes dead owners' stock rules, and then their leases.
func freeLeases(ctx context.Context, h *reconcile.Host, network string, dir ipam.Dir, leases []ipam.Lease) error {
	start := time.Now()
	stillDead := func() (dead []*model.Attachment) {
		// An owner that has come back since the scan has a new lease, or is about to.
		leases = slices.DeleteFunc(leases, func(l ipam.Lease) bool {
			now, _ := dir.Read(l.Addr)
			return now != l || h.Store.Has(ledger.Pending, ipam.KeyOf(l.Owner))
		})
		for _, l := range leases {
			dead = append(dead, stockRecord(network, l.ContainerID, l.Addr))
		}
		return dead
	}
	if err := removeRules(ctx, h, stillDead); err != nil {
		return fmt.Errorf("remove the rules of dead containers: %w", err)
	}
	var addrs []netip.Addr
	for _, l := range leases {
		addrs = append(addrs, l.Addr)
	}
	h.Tolerate("cannot clear stale UDP flows", flows.Abandoned(addrs))
	err := dir.Release(ctx, leases...)
	for _, l := range leases {
		h.History.Reclaimed(stockRecord(network, l.ContainerID, l.Addr), "leftover "+string(LeftLease), start, err)
	}
	return err
}
