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
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
)

const (
	// settleTime lets the events of one change arrive together.
	settleTime = 10 * time.Millisecond
	// graceTime is how long a call under way gets to account for a change. Most changes
	// are its own, and it mends the others.
	graceTime = 150 * time.Millisecond
	// mostWaits is for how many transactions in a row a repair stands back after that.
	mostWaits = 3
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
	// tables is the latest stamp of legacy iptables.
	tables        uint64
	sysctlsPolled time.Time

	pending pending
	// leftover is nil unless the latest repair could not vouch for the host.
	leftover *leftover
	backoff  backoff
	// pausedUntil holds back the next repair. rulesPausedUntil, which is never later, takes its place
	// if rules may be missing.
	pausedUntil, rulesPausedUntil time.Time
}

// pending is what has changed, and no transaction has accounted for yet.
type pending struct {
	duty.Changes
	// tablesChanged and sysctlsDue come from polling, and not from events.
	tablesChanged, sysctlsDue bool
	// noticed is when the host was found out of order, or zero.
	noticed time.Time
	// waits counts the transactions that have been waited for since.
	waits int
}

// leftover is what a repair has left that failed, or could not verify the rules. That alone
// starts no other repair before retryAt.
type leftover struct {
	// failures counts such repairs in a row.
	failures int
	retryAt  time.Time
	// ruleset is the version from before the repair. A later change may have come too late for it.
	ruleset reconcile.RulesetVersion
	// inRules means that some rules could not be mended.
	inRules bool
	// linksDiffer means that Host.Unchanged is false as it is, and so cannot tell of new damage.
	linksDiffer bool
	// echoes means that the next events about links may be those of the failed repair itself.
	echoes bool
}

func (h *healer) run(ctx context.Context) error {
	runner := pace.Runner{Wake: h.watcher.Ready, Settle: settleTime}
	runner.Run(ctx, func(bool) pace.Next { return h.step(ctx) })
	return nil
}

// step looks at the host, and mends it if that is due.
func (h *healer) step(ctx context.Context) pace.Next {
	end := h.health.begin("watch", repairTime)
	defer end()
	heard := h.takeEvents()
	nextPoll := h.poll(ctx)
	now := time.Now()
	host := h.newHost()
	h.acceptVerifiedRules(host)
	if h.inOrder(ctx, host) {
		h.pending = pending{}
		return h.afterLook(heard, now, nextPoll)
	}

	if h.pending.noticed.IsZero() {
		h.pending.noticed = now
	}
	if until := h.pauseEnd(); now.Before(until) {
		h.noteActivity() // the metrics must show the drift meanwhile
		// A flush must be heard of even during a long pause.
		nextLook := now.Add(min(until.Sub(now), legacyPoll))
		return pace.Next{NotBefore: nextLook, Due: nextLook}
	}
	if now.Sub(h.pending.noticed) < graceTime && host.Busy() {
		return pace.Next{Due: time.Now().Add(settleTime)}
	}
	// A repair would have to wait for a transaction under way, which may well account for the change.
	if h.pending.waits < mostWaits && ledger.Held(host.Store.HostLock()) {
		h.pending.waits++
		host.AwaitTransaction(ctx)
		return pace.Next{Due: time.Now()}
	}
	h.mend(ctx)
	return pace.Next{Due: time.Now().Add(settleTime)} // by then the repair's own events have arrived
}

// rulesInDoubt reports whether rules may be missing.
func (h *healer) rulesInDoubt() bool {
	return h.pending.Lost || h.pending.rulesChanged() || (h.leftover != nil && h.leftover.inRules)
}

// pauseEnd returns when what is pending may be mended.
func (h *healer) pauseEnd() time.Time {
	if h.rulesInDoubt() {
		return h.rulesPausedUntil
	}
	return h.pausedUntil
}

// takeEvents adds the kernel's latest events to what is pending, and returns them.
func (h *healer) takeEvents() duty.Changes {
	heard := h.watcher.Take()
	if len(heard.Namespaces) > 0 {
		h.noteActivity() // a stock container may have left something for gc
	}
	if h.leftover != nil && h.leftover.echoes {
		// Otherwise each failing repair would start the next. The retry finds what else they told of.
		heard.Links, heard.Routing, heard.Sysctls = nil, false, false
		h.leftover.echoes = false
	}
	h.pending.Add(heard)
	return heard
}

// poll looks for what sends no event, and returns when it should look again.
func (h *healer) poll(ctx context.Context) time.Time {
	if time.Since(h.sysctlsPolled) >= sysctlPoll {
		h.pending.sysctlsDue = true
		h.sysctlsPolled = time.Now()
	}
	tables, err := h.stamper.Stamp(ctx)
	if err == nil && tables != h.tables {
		h.tables = tables
		h.pending.tablesChanged = true
	}
	if h.stamper.Legacy {
		return time.Now().Add(legacyPoll)
	}
	return h.sysctlsPolled.Add(sysctlPoll)
}

// afterLook plans the next step after a look that began at start and found the host in order.
func (h *healer) afterLook(heard duty.Changes, start, nextPoll time.Time) pace.Next {
	next := pace.Next{Due: nextPoll}
	if h.leftover != nil && h.leftover.retryAt.Before(nextPoll) {
		next.Due = h.leftover.retryAt
	}
	// In a burst of calls, looking takes a fifth of the time, and the calls have the rest.
	if heard.Generation != 0 || len(heard.Links) > 0 {
		next.NotBefore = time.Now().Add(min(4*time.Since(start), 5*settleTime))
	}
	return next
}

func (p pending) rulesChanged() bool { return p.Generation != 0 || p.tablesChanged }

// acceptVerifiedRules forgets the pending changes of rules if a transaction has seen them.
func (h *healer) acceptVerifiedRules(host *reconcile.Host) {
	if !h.pending.rulesChanged() {
		return
	}
	changed := reconcile.RulesetVersion{Generation: h.pending.Generation, Tables: h.tables}
	verified, known := host.Verified()
	foundInOrder := known && verified.Covers(changed)
	triedInVain := h.leftover != nil && h.leftover.ruleset.Covers(changed)
	if foundInOrder || triedInVain {
		h.pending.Generation = 0
		h.pending.tablesChanged = false
	}
}

// inOrder reports whether nothing that is pending needs a repair.
func (h *healer) inOrder(ctx context.Context, host *reconcile.Host) bool {
	retryDue := h.leftover != nil && !time.Now().Before(h.leftover.retryAt)
	if h.pending.Lost || h.pending.rulesChanged() || retryDue {
		return false
	}
	return !h.lostFilter(host) && h.linksInOrder(ctx, host)
}

// lostFilter reports whether a link of ours has lost a tc filter, which may have been a guard.
func (h *healer) lostFilter(host *reconcile.Host) bool {
	lost := h.pending.Filters
	if len(lost) == 0 {
		return false
	}
	ofContainers := h.attachments(func(rec *model.Attachment) bool { return touches(duty.Changes{Links: lost}, rec) })
	return len(ofContainers) > 0 || slices.ContainsFunc(host.SharedLinks(), func(index int) bool { return lost[index] })
}

// linksInOrder is inOrder for links, routes, sysctls and namespaces.
func (h *healer) linksInOrder(ctx context.Context, host *reconcile.Host) bool {
	p := h.pending
	hostWide := p.Sysctls || p.Routing
	var sharedLinkChanged bool
	var keys []model.Key
	switch {
	case len(p.Links) > 0 || len(p.Namespaces) > 0:
		sharedLinkChanged = slices.ContainsFunc(host.SharedLinks(), func(index int) bool { return p.Links[index] })
		// A link that goes down loses its routes with no event for them, so any attachment may be harmed.
		keys = h.attachments(func(rec *model.Attachment) bool { return sharedLinkChanged || touches(p.Changes, rec) })
	case !hostWide && !p.sysctlsDue:
		return true
	}
	if h.leftover != nil && h.leftover.linksDiffer {
		// Only the events themselves can tell whether something else has broken.
		return !hostWide && !sharedLinkChanged && len(keys) == 0
	}
	mayHarmFeatures := p.Routing || sharedLinkChanged
	return host.Unchanged(keys...) && (!mayHarmFeatures || host.FeaturesUnchanged(ctx))
}

// attachments returns the keys of those that are chosen.
func (h *healer) attachments(chosen func(*model.Attachment) bool) (keys []model.Key) {
	records, _ := h.index.Records()
	for _, rec := range records {
		if chosen(rec) {
			keys = append(keys, rec.Key())
		}
	}
	return keys
}

// touches reports whether the changes are about an attachment's namespace or one of its veths.
func touches(c duty.Changes, rec *model.Attachment) bool {
	for _, iface := range rec.Interfaces {
		for _, veth := range iface.Veths {
			if c.Links[veth.Index] {
				return true
			}
		}
	}
	return c.Namespaces[rec.Sandbox.NSID]
}

// mend repairs the running containers as CHECK does. Whatever may wait for a delegate or
// for Docker is left to the other duties.
func (h *healer) mend(ctx context.Context) {
	h.work(ctx, "repair", repairTime, func(ctx context.Context, host *reconcile.Host) {
		start := time.Now()
		h.metrics.Compared()
		if h.pending.Lost {
			h.metrics.LostEvents()
			h.log.Info("events were lost, so everything is compared")
		}
		r := repair{start: start, noticed: h.pending.noticed, forRules: h.rulesInDoubt()}
		h.pending = pending{}
		h.stamper = iptables.Stamper{} // it finds out anew whether the host uses legacy iptables

		r.ruleset = host.RulesetVersion(ctx)
		r.run(ctx, host)
		h.reportRepair(r.drift, start, r.err)
		h.health.repaired(r.err)
		h.noteLeftover(host, r)
		h.pause(r)
	})
}

// repair is one run of mend.
type repair struct {
	// noticed is when the host was found out of order, and ruleset the version that it had at the start.
	start, noticed time.Time
	ruleset        reconcile.RulesetVersion
	// forRules means that it was started because rules may be missing.
	forRules bool

	drift []model.Drift
	err   error
	// rulesFailed means that some rules are not known to be in order.
	rulesFailed bool
}

func (r *repair) run(ctx context.Context, host *reconcile.Host) {
	// The rules are mended even where no folder can be made.
	createErr := host.Store.Create()
	out, drift, err := heal.RepairRunning(ctx, host)
	if out != nil {
		err = errors.Join(err, out.Err())
	}
	r.drift = drift
	r.err = errors.Join(createErr, err)
	r.rulesFailed = out == nil || out.RulesErr() != nil
}

// noteLeftover plans a retry, unless a repair vouches for the host.
func (h *healer) noteLeftover(host *reconcile.Host, r repair) {
	_, verified := host.Verified()
	if r.err == nil && verified {
		h.leftover = nil
		return
	}
	earlierFailures := 0
	if h.leftover != nil {
		earlierFailures = h.leftover.failures
	}
	retries := pace.Backoff{First: graceTime, Longest: time.Minute}
	if r.rulesFailed {
		retries.Longest = 2 * longestForRules(time.Since(r.start))
	}
	linksDiffer := !host.Unchanged(h.attachments(func(*model.Attachment) bool { return true })...)
	h.leftover = &leftover{
		failures:    earlierFailures + 1,
		retryAt:     time.Now().Add(retries.Pause(earlierFailures)),
		ruleset:     r.ruleset,
		inRules:     r.rulesFailed,
		linksDiffer: linksDiffer,
		echoes:      linksDiffer && r.err != nil,
	}
}

// pause holds back the next repair, if this one was in vain or keeps being undone.
func (h *healer) pause(r repair) {
	now := time.Now()
	took := now.Sub(r.start)
	inVain := len(r.drift) == 0 || r.err != nil
	var pause time.Duration
	if inVain {
		pause = h.backoff.afterNothing(took, now)
	} else {
		pause = h.backoff.afterMending(r.drift, r.noticed, now)
	}
	rulesPause := min(pause, longestForRules(took))
	if r.forRules {
		pause = rulesPause
	}
	h.pausedUntil = now.Add(pause)
	h.rulesPausedUntil = now.Add(rulesPause)
	if pause == 0 || inVain {
		return
	}
	h.metrics.BackedOff(pause, h.pausedUntil.Add(undoneWithin))
	what := model.Summarize(r.drift)
	if h.warnings.isNews(what, now) {
		h.log.Warn("another program keeps undoing a repair; backing off", "pause", pause, "what", what)
	}
}
