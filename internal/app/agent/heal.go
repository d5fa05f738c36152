package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
)

const (
	// settleTime lets the events of one change arrive together.
	settleTime = 10 * time.Millisecond
	// graceTime is how long a call under way gets to account for a change. Most changes
	// are its own, and it mends the others.
	graceTime = 150 * time.Millisecond
	// Legacy iptables sends no events, and nor do most sysctls, such as route_localnet.
	legacyPoll = 500 * time.Millisecond
	sysctlPoll = 5 * time.Second
	// repairTime bounds one repair.
	repairTime = 2 * time.Minute
)

// healer turns events into repairs. An event only makes it look, cheaply, whether the
// last transaction has left the host as it is now. So the calls' changes and its own
// start no repair, and the host lock stays free.
type healer struct {
	*agent
	watcher *duty.Watcher
	stamper iptables.Stamper
	backoff backoff

	// changes are those that nothing has accounted for yet. tables is the latest stamp of
	// legacy iptables, and tablesChanged belongs with the changes.
	changes       duty.Changes
	tables        uint64
	tablesChanged bool
	polledAt      time.Time
	// noticed is when the host was found out of order, or zero.
	noticed time.Time
	// pausedUntil holds back the next repair.
	pausedUntil time.Time

	// After a repair that could not vouch for the host, these say what it has left. The
	// same is not tried again before retryAt.
	failures int
	retryAt  time.Time
	leftMark reconcile.Mark
	leftOver []model.Drift
}

func (h *healer) run(ctx context.Context) error {
	for timer := time.NewTimer(0); ; timer.Reset(h.step(ctx)) {
		select {
		case <-ctx.Done():
			return nil
		case err := <-h.watcher.Failed:
			return err
		case <-h.watcher.Ready:
			pace.Sleep(ctx, settleTime)
		case <-timer.C:
		}
	}
}

// step looks, and mends if that is due. It returns the time until the next step, should no
// event come.
func (h *healer) step(ctx context.Context) (wait time.Duration) {
	defer h.health.begin("watch", repairTime)()
	heard := h.watcher.Take()
	if h.changes.Add(heard); len(heard.Namespaces) > 0 {
		h.stirs.Add(1) // a stock container may have left something for gc
	}
	wait = h.poll(ctx)
	now := time.Now()
	if !h.noticed.IsZero() && now.Before(h.pausedUntil) {
		pace.Sleep(ctx, h.pausedUntil.Sub(now))
		return 0
	}
	host := h.newHost()
	if h.inOrder(host) {
		h.changes, h.tablesChanged, h.noticed = duty.Changes{}, false, time.Time{}
		if heard.Generation != 0 || len(heard.Links) > 0 { // a burst of calls should have the processor
			pace.Sleep(ctx, min(4*time.Since(now), 5*settleTime))
		}
		if h.failures > 0 {
			return min(wait, time.Until(h.retryAt))
		}
		return wait
	}
	if h.noticed.IsZero() {
		h.noticed = now
	}
	if now.Before(h.pausedUntil) {
		h.stirs.Add(1) // it is there for the metrics to see
		return 0
	}
	if now.Sub(h.noticed) < graceTime && host.Busy() {
		return settleTime
	}
	h.mend(ctx)
	return 0
}

// poll looks for what sends no event, and returns the time until it should again.
func (h *healer) poll(ctx context.Context) time.Duration {
	if time.Since(h.polledAt) >= sysctlPoll {
		h.changes.Sysctls, h.polledAt = true, time.Now()
	}
	if tables, err := h.stamper.Stamp(ctx); err == nil && tables != h.tables {
		h.tables, h.tablesChanged = tables, true
	}
	if h.stamper.Legacy {
		return legacyPoll
	}
	return sysctlPoll - time.Since(h.polledAt)
}

func (h *healer) inOrder(host *reconcile.Host) bool {
	c := h.changes
	if c.Lost || (h.failures > 0 && !time.Now().Before(h.retryAt)) {
		return false
	}
	if c.Generation != 0 || h.tablesChanged {
		seen := reconcile.Mark{Generation: c.Generation, Tables: h.tables}
		if verified, ok := host.Verified(); (!ok || !verified.Covers(seen)) && (h.failures == 0 || !h.leftMark.Covers(seen)) {
			return false
		}
		h.changes.Generation, h.tablesChanged = 0, false
	}
	if !c.Sysctls && !c.Routing && len(c.Links)+len(c.Namespaces) == 0 {
		return true
	}
	drift, known := host.LinkDrift(h.concerned)
	if len(drift) == 0 {
		drift = host.OverlayDrift(func(index int) bool { return c.Routing || c.Links[index] })
	}
	return (known || h.failures > 0) && !slices.ContainsFunc(drift, func(d model.Drift) bool { return !slices.Contains(h.leftOver, d) })
}

// concerned returns the attachments that the changes may have harmed.
func (h *healer) concerned(sharedLinks []int) (keys []model.Key) {
	c := h.changes
	if len(c.Links)+len(c.Namespaces) == 0 {
		return nil
	}
	// A link that goes down loses its routes with no event for them.
	all := slices.ContainsFunc(sharedLinks, func(index int) bool { return c.Links[index] })
	records, _ := h.index.Records()
	for _, rec := range records {
		if all || c.Namespaces[rec.Sandbox.NSID] || slices.ContainsFunc(rec.Interfaces, func(iface model.Interface) bool {
			return slices.ContainsFunc(iface.Veths, func(veth model.Veth) bool { return c.Links[veth.Index] })
		}) {
			keys = append(keys, rec.Key())
		}
	}
	return keys
}

// mend repairs the running containers as CHECK does. Whatever may wait for a delegate or
// for Docker is left to the other duties.
func (h *healer) mend(ctx context.Context) {
	h.work(ctx, "repair", repairTime, func(ctx context.Context, host *reconcile.Host) {
		start, noticed := time.Now(), h.noticed
		if h.metrics.Compared(); h.changes.Lost {
			h.metrics.LostEvents()
			h.log.Info("events were lost, so everything is compared")
		}
		h.changes, h.tablesChanged, h.noticed, h.stamper = duty.Changes{}, false, time.Time{}, iptables.Stamper{}
		var drift []model.Drift
		err := host.Store.Create()
		if err == nil {
			var out *reconcile.Outcome
			if out, drift, err = heal.RepairRunning(ctx, host, reconcile.Edit{}); out != nil {
				err = errors.Join(err, out.Err())
			}
		}
		h.mended(drift, start, err)
		h.health.repaired(err)
		h.planRetry(ctx, host, drift, err)
		h.pause(drift, err, noticed, start)
	})
}

func (h *healer) planRetry(ctx context.Context, host *reconcile.Host, drift []model.Drift, err error) {
	if _, verified := host.Verified(); err == nil && verified {
		h.failures, h.leftOver = 0, nil
		return
	}
	h.retryAt, h.leftMark, h.leftOver = time.Now().Add(doubled(graceTime, h.failures, time.Minute)), host.Mark(ctx), nil
	if h.failures++; err != nil {
		h.leftOver = drift
	}
}

func (h *healer) pause(drift []model.Drift, err error, noticed, start time.Time) {
	now := time.Now()
	if len(drift) == 0 || err != nil {
		h.pausedUntil = now.Add(h.backoff.afterNothing(now.Sub(start), now))
		return
	}
	pause := h.backoff.afterMending(drift, noticed, now)
	if h.pausedUntil = now.Add(pause); pause > 0 {
		h.metrics.BackedOff(pause, h.pausedUntil.Add(undoneWithin))
		h.log.Warn("another program keeps undoing a repair; backing off", "pause", pause, "what", model.Summarize(drift))
	}
}
