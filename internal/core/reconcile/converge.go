package reconcile

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// comparison is one pass over the whole host.
type comparison struct {
	*transaction
	*Outcome
	facts    desired.Facts
	features []*featureState
	guards   guardState
	// transitUnknown means that the host's own networks could not be listed. Their table then
	// stays as it is.
	transitUnknown bool
	// verified is the stamp under which the rules were last found in order. It is not valid if
	// they were not, or if the next call has to look again all the same.
	verified stamp
	// firewalldRuns says that firewalld has a table in the kernel.
	firewalldRuns bool
}

// featureState is one feature in a comparison.
type featureState struct {
	Feature
	Wants
	// unobserved is why its facts are not known, and tablesErr why its tables are not in order.
	unobserved, tablesErr error
}

// refused reports whether the kernel has refused the feature's tables, and its files must be put back.
func (f *featureState) refused() bool { return f.Tables.Revert && f.tablesErr != nil }

// converge makes the host match after, and logs what was wrong.
func (t *transaction) converge(ctx context.Context, before, after desired.Snapshot) *comparison {
	c := t.compare(ctx, before, after)
	t.logMended(c.Drift)
	t.Tolerate("cannot reconcile the host", c.Err())
	c.planRestore()
	c.planFirewalld()
	return c
}

func (h *Host) logMended(drift []model.Drift) {
	for _, d := range drift {
		h.Log.Info("mended", "problem", d.Kind, "what", d.What)
	}
}

func (t *transaction) compare(ctx context.Context, before, after desired.Snapshot) *comparison {
	c := t.newComparison(after)
	c.run(ctx, before)
	return c
}

// run works out the desired state, and runs every syncer in three stages. In this order no
// link is ever open without the rules that guard it, nor is route_localnet or forwarding on.
func (c *comparison) run(ctx context.Context, before desired.Snapshot) {
	c.observe(ctx, before)
	c.desire()

	disowned := c.observationOf(c.Snapshot).disownedBridges()
	c.closeLinks(ctx, c.State.Links.Unused)
	c.closeGuards(ctx, c.State.Links.Unused, disowned)
	c.syncRules(ctx, disowned)
	c.openLinks(ctx)
	c.openGuards(ctx)
	c.openFeatures(ctx)

	for _, rec := range c.Snapshot.In(model.Attached) {
		if rec.RulesLost {
			c.Note(model.Missing, "rules that stock plugins write for "+rec.String())
		}
	}
}

func (t *transaction) newComparison(s desired.Snapshot) *comparison {
	c := &comparison{transaction: t, Outcome: &Outcome{Snapshot: s}}
	for _, feature := range t.Features {
		c.features = append(c.features, &featureState{Feature: feature})
	}
	return c
}

// desire fills in the desired state, of the core and of each feature.
func (c *comparison) desire() {
	c.State = desired.Of(c.Snapshot, c.facts)
	for _, f := range c.features {
		f.Wants = f.Desired(c.Snapshot, c.facts)
		c.Add(model.Report{Drift: f.Drift})
	}
}

// sync runs a syncer, which may be nil. It changes the host unless the transaction only looks.
func (t *transaction) sync(ctx context.Context, syncer model.Syncer) model.Report {
	switch {
	case syncer == nil:
		return model.Report{}
	case t.looksOnly:
		return syncer.Diff(ctx)
	}
	return syncer.Apply(ctx)
}

// closeLinks is the first stage. It removes what is unused while its rules are still in place.
func (c *comparison) closeLinks(ctx context.Context, unused model.Unused) {
	c.Add(c.sync(ctx, &hostnet.Syncer{Want: model.Links{Unused: unused}}))
	for _, f := range c.features {
		c.Add(c.sync(ctx, f.Close))
	}
}

// syncRules is the second stage. Stock plugins and Docker ignore our locks, so it does not trust a
// write: it repeats until a round finds nothing to do. Links named in leaving need no guard.
func (c *comparison) syncRules(ctx context.Context, leaving []string) {
	const rounds = 5
	rules := c.newFirewall(c.State.Rules, c.Snapshot.Notes.AdminChains, leaving)
	var failures []model.Failure
	for range rounds {
		// Only a stamp from before a clean round is known to stand for rules that are in order.
		stampBefore := c.readStamp(ctx)
		round := c.syncTables(ctx)
		round.Add(c.sync(ctx, rules))
		c.noteAdminChains(rules.admin)

		failures = round.Failures // those of an earlier round have been overcome
		round.Failures = nil
		c.Add(round)
		if len(round.Drift) == 0 && len(failures) == 0 {
			c.verified = stampBefore
			break
		}
		if c.looksOnly || ctx.Err() != nil || rules.retryIsUseless() {
			break
		}
	}
	lasting := rules.lastingFailures(c.looksOnly)
	if len(lasting) > 0 {
		c.verified = stamp{} // every call tries again, and no ADD takes the fast path past its error
	}
	c.Failures = slices.Concat(c.Failures, failures, lasting)
	c.Firewall = rules.found
}

// syncTables writes the features' tables and the transit table. They hold limits and cannot overrule
// a firewall, so they come before the core's rules, which let clients in.
func (c *comparison) syncTables(ctx context.Context) (round model.Report) {
	for _, f := range c.features {
		var report model.Report
		if f.unobserved != nil {
			report.Fail(f.Tables.Failure, f.unobserved)
		} else {
			report = c.sync(ctx, tableSyncer{c.Host, f.Tables})
		}
		f.tablesErr = report.Err()
		round.Add(report)
	}
	round.Add(c.syncPassMarks(ctx))
	if !c.transitUnknown {
		round.Add(c.syncTransit(ctx, c.State.Rules))
	}
	return round
}

func (c *comparison) noteAdminChains(chains []model.AdminChain) {
	notes := c.Snapshot.Notes
	notes.AdminChains = chains
	c.keepNotes(notes)
}

// openLinks is the third stage, for the core. It makes the links whose rules are in place.
func (c *comparison) openLinks(ctx context.Context) {
	syncer := &hostnet.Syncer{Want: c.guardedLinks(ctx), SubnetRoutes: c.Depth == Thorough}
	c.Add(c.sync(ctx, syncer))
	if len(syncer.Switched) > 0 {
		c.Tolerate("cannot note the changed sysctls", c.Store.AddSysctlChanges(syncer.Switched))
	}
}

// guardedLinks selects from the desired links those that are safe to make, and worth a look.
func (c *comparison) guardedLinks(ctx context.Context) model.Links {
	unguarded := func(n model.Network) bool {
		return slices.ContainsFunc(c.Failures, func(f model.Failure) bool { return f.Backend == n.Backend })
	}
	links := c.State.Links
	if c.ErrIn(model.InFirewall) != nil {
		guarded := c.Snapshot.WithoutNetworks(unguarded)
		guarded = guarded.WithoutAttachments(func(rec *model.Attachment) bool { return unguarded(rec.Network) })
		links = desired.Of(guarded, desired.Facts{}).Links
	}
	links.Unused = model.Unused{} // the first stage has seen to that

	// A veth or route seldom goes wrong by itself, so while the shared links hold only the edit's own are looked at.
	if c.cache.linksHold && c.Depth != Thorough {
		var own model.Links
		if rec := RecordPut(c.edits); rec != nil && !unguarded(rec.Network) {
			own = desired.OwnLinks(rec)
		}
		links.Veths = own.Veths
		links.Routes = own.Routes
	}
	// Forwarding must not come before the rules that limit it.
	transitFailed := slices.ContainsFunc(c.Failures, func(f model.Failure) bool { return f.Forwarding })
	if transitFailed || ctx.Err() != nil {
		links.Forward4 = false
		links.Forward6 = false
	}
	return links
}

// openFeatures is the third stage for each feature whose tables are in order.
func (c *comparison) openFeatures(ctx context.Context) {
	for _, f := range c.features {
		if f.tablesErr == nil {
			c.Add(c.sync(ctx, f.Open))
		}
	}
}

// refusal returns why some feature's files must be put back, or nil.
func (c *comparison) refusal() (err error) {
	for _, f := range c.features {
		if f.refused() {
			err = errors.Join(err, f.tablesErr)
		}
	}
	return cnierr.Host.Wrap(err)
}
