package firewalld

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/model"
)

// Failure says that no network is refused for firewalld's sake.
var Failure = model.Failure{Area: model.InFirewalld}

// Syncer is the model.Syncer of firewalld. Whoever applies it must keep other processes from doing the same.
type Syncer struct {
	Want model.Zoning
	// Unrecorded says which of our bindings stay although Want does not ask for them.
	Unrecorded model.Unrecorded
	// Reload wraps a reload of firewalld, which may flush other programs' rules.
	Reload func(ctx context.Context, reload func() error) error
	// Reset also removes our policy, so that nothing of ours is left in firewalld's configuration.
	Reset bool
}

// Diff implements model.Syncer.
func (s Syncer) Diff(ctx context.Context) model.Report { return s.sync(ctx, true) }

// Apply implements model.Syncer.
func (s Syncer) Apply(ctx context.Context) model.Report { return s.sync(ctx, false) }

// run is one comparison.
type run struct {
	Syncer
	*bus
	dryRun bool
	owned  owned
	drift  []model.Drift
	// refused holds the failures that leave the bus usable.
	refused error
}

func (s Syncer) sync(ctx context.Context, dryRun bool) (report model.Report) {
	if s.Want.Equal(model.Zoning{}) && !OwnsAnything() {
		return report
	}
	owned, err := loadOwned()
	if err != nil {
		report.Fail(Failure, err)
		return report
	}
	b, disconnect := connect(ctx)
	defer disconnect()
	r := &run{Syncer: s, bus: b, dryRun: dryRun, owned: owned}
	r.syncBindings(s.Want)
	if s.Reset {
		r.removePolicy()
	} else {
		r.syncPolicy(acceptRules(s.Want))
	}
	report.Drift = r.drift
	report.Fail(Failure, errors.Join(r.refused, r.err))
	return report
}

// mayWrite reports whether this is no dry run, and every question so far has been answered.
func (r *run) mayWrite() bool { return !r.dryRun && r.err == nil }

// change notes a difference and mends it, unless an answer that it rests on is missing.
func (r *run) change(what string, mend func() error) {
	if r.err != nil {
		return
	}
	r.drift = append(r.drift, model.Drift{Kind: model.FirewalldDrift, What: what})
	if r.dryRun {
		return
	}
	err := mend()
	// An error that has failed the bus is in r.err already.
	if !errors.Is(err, r.err) {
		r.refused = errors.Join(r.refused, err)
	}
}

// configuration is one of firewalld's two configurations.
type configuration string

const (
	running   configuration = "runtime"
	permanent configuration = "permanent"
)
