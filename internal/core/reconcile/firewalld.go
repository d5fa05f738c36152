package reconcile

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/firewalld"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// firewalld is another process, and slow, so it is never asked under the host lock. A
// full comparison only finds out whether it must be, which happens once the lock is free.

func zoningOf(s desired.Snapshot) model.Zoning {
	return desired.Zoning(s, func(b model.Bridge) bool { return b.MAC == hostnet.StableMAC(b.Name) })
}

// zoningHolds reports whether firewalld has been seen to hold want since it last loaded
// its configuration. paused says that it has just failed to take want.
func (h *Host) zoningHolds(instance uint64, want model.Zoning) (holds, paused bool) {
	if want.Equal(model.Zoning{}) && !firewalld.OwnsAnything() {
		return true, false
	}
	last := h.Store.Zoned()
	same := last.Instance == instance && last.Zoning.Equal(want)
	return same && last.RetryAt == 0, same && last.RetryAt > ledger.Now()
}

// noteZoning reports whether firewalld, if it runs, may differ from the ledger.
func (t *tx) noteZoning(out *Outcome) (differs bool) {
	instance := firewalld.Instance(&t.nft)
	if out.firewalld = instance != 0; !out.firewalld {
		return false
	}
	holds, paused := t.zoningHolds(instance, zoningOf(out.Snapshot))
	out.zoningDue = t.Thorough || (!holds && !paused)
	return !holds
}

// syncZoning makes firewalld match the ledger as it is by now, if that is due.
func (h *Host) syncZoning(ctx context.Context, out *Outcome, thorough bool) {
	if !out.zoningDue {
		return
	}
	reloaded := false
	syncer := firewalld.Syncer{Reload: func(ctx context.Context, reload func() error) error {
		h.Log.Info("reloading firewalld", "policy", firewalld.PolicyName)
		reloaded = true
		return iptables.Preserve(ctx, reload)
	}}
	out.zoningErr = h.lockedFirewalld(ctx, func(s desired.Snapshot) error {
		want, instance := zoningOf(s), firewalld.Instance(&h.nft)
		if holds, paused := h.zoningHolds(instance, want); !thorough && (holds || paused) {
			return nil // another call has seen to it meanwhile
		}
		syncer.Vacant = newVacancy(ctx, s, out.disowned...).proved
		drift, err := syncer.Sync(ctx, want)
		for _, d := range drift {
			h.Log.Info("mended", "problem", d.Kind, "what", d.What)
		}
		if out.addDrift(drift); reloaded {
			instance = firewalld.Instance(&h.nft)
		}
		zoned := ledger.Zoned{Instance: instance, Zoning: want}
		if err != nil {
			zoned.RetryAt = ledger.Now() + RetryPause
		}
		return errors.Join(err, h.Store.PutZoned(zoned))
	})
	h.Tolerate("firewalld may keep containers from connecting out", out.zoningErr)
	if reloaded { // what other calls wrote during the reload may be lost
		_, err := h.transact(ctx, Edit{})
		h.Tolerate("cannot reconcile the host", err)
	}
}

// lockedFirewalld calls f with the ledger's contents, under the firewalld lock.
func (h *Host) lockedFirewalld(ctx context.Context, f func(desired.Snapshot) error) error {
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
	return f(contents.Snapshot)
}

// CompareZoning adds to what Compare has found what Update would mend in firewalld.
func (h *Host) CompareZoning(ctx context.Context, out *Outcome) {
	defer h.nft.Close()
	if firewalld.Instance(&h.nft) == 0 {
		return
	}
	drift, err := firewalld.Syncer{DryRun: true, Vacant: newVacancy(ctx, out.Snapshot).proved}.Sync(ctx, zoningOf(out.Snapshot))
	out.addDrift(drift)
	out.zoningErr = err
}

// ZoningErr returns why firewalld is not known to be in order.
func (o *Outcome) ZoningErr() error { return o.zoningErr }
