package reconcile

import (
	"context"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/firewalld"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// firewalld is another process, and slow, so it is never asked under the host lock. A comparison
// only finds out whether it must be. The asking is later work, under a lock of its own.

func zoningOf(s desired.Snapshot) model.Zoning {
	return desired.Zoning(s, func(b model.Bridge) bool { return b.MAC == hostnet.StableMAC(b.Name) })
}

// zoningHolds reports whether firewalld has been seen to hold want since it last loaded its
// configuration. paused says that it has just failed to take want.
func (h *Host) zoningHolds(instance uint64, want model.Zoning) (holds, paused bool) {
	if want.Equal(model.Zoning{}) && !firewalld.OwnsAnything() {
		return true, false
	}
	last := h.Store.FirewalldCache()
	if last.Instance != instance || !last.Zoning.Equal(want) {
		return false, false
	}
	return last.RetryAt == 0, last.RetryAt > ledger.Now()
}

// planFirewalld adds a task if firewalld runs and may differ from the ledger.
func (c *comparison) planFirewalld() {
	instance := firewalld.Instance(&c.nft)
	c.firewalldRuns = instance != 0
	if !c.firewalldRuns {
		return
	}
	holds, paused := c.zoningHolds(instance, zoningOf(c.Snapshot))
	if !holds {
		c.verified = stamp{} // every call looks, until one has seen to it
	}
	due := c.Depth == Thorough || (!holds && !paused)
	if due && !c.followsUp {
		c.Later = append(c.Later, c.syncFirewalld)
	}
}

// syncFirewalld makes firewalld match the ledger as it is by now.
func (c *comparison) syncFirewalld(ctx context.Context) (report model.Report) {
	reloaded := false
	reload := func(ctx context.Context, reload func() error) error {
		c.Log.Info("reloading firewalld", "policy", firewalld.PolicyName)
		reloaded = true
		return iptables.Preserve(ctx, reload)
	}
	err := c.underFirewalldLock(ctx, func(s desired.Snapshot) error {
		s.Disowned = c.Snapshot.Disowned
		want := zoningOf(s)
		instance := firewalld.Instance(&c.nft)
		holds, paused := c.zoningHolds(instance, want)
		if (holds || paused) && c.Depth != Thorough {
			return nil // another call has seen to it meanwhile
		}
		host := c.newTransaction(ctx, nil).observationOf(s)
		report = firewalld.Syncer{Want: want, Unrecorded: host, Reload: reload}.Apply(ctx)
		c.logMended(report.Drift)

		zoned := ledger.FirewalldCache{Instance: instance, Zoning: want}
		if reloaded {
			zoned.Instance = firewalld.Instance(&c.nft)
		}
		if report.Err() != nil {
			zoned.RetryAt = ledger.Now() + RetryPause
		}
		return c.Store.PutFirewalldCache(zoned)
	})
	report.Fail(firewalld.Failure, err)
	c.Tolerate("firewalld may keep containers from connecting out", report.Err())
	if reloaded { // what other calls wrote during the reload may be lost
		c.compareAgain(ctx)
	}
	return report
}

// underFirewalldLock calls work with the ledger's contents.
func (h *Host) underFirewalldLock(ctx context.Context, work func(desired.Snapshot) error) error {
	held, err := h.acquire(ctx, h.Store.FirewalldLock(), "the firewalld lock")
	if err != nil {
		return err
	}
	defer held.Release()
	defer h.nft.Close()
	contents, err := h.Contents()
	if err != nil {
		return err
	}
	return work(contents.Snapshot)
}

// CompareFirewalld adds to what Compare has found what Update would mend in firewalld.
func (h *Host) CompareFirewalld(ctx context.Context, out *Outcome) {
	defer h.nft.Close()
	if firewalld.Instance(&h.nft) == 0 {
		return
	}
	host := h.newTransaction(ctx, nil).observationOf(out.Snapshot)
	out.Add(firewalld.Syncer{Want: zoningOf(out.Snapshot), Unrecorded: host}.Diff(ctx))
}
