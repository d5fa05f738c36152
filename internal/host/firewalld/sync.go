package firewalld

import (
	"context"
	"errors"
	"net/netip"

	"nomad-bridge-cni/internal/model"
)

// Syncer compares firewalld with a model.Zoning. Unless DryRun is set it makes up the
// difference, and its caller must keep other processes from doing the same.
type Syncer struct {
	DryRun bool
	// Vacant says that no container without a record is in a subnet.
	Vacant func(netip.Prefix) bool
	// Reload wraps a reload of firewalld, which may flush other programs' rules.
	Reload func(ctx context.Context, reload func() error) error
}

// Sync returns what differed. It goes on past what firewalld refuses.
func (s Syncer) Sync(ctx context.Context, want model.Zoning) ([]model.Drift, error) {
	if want.Equal(model.Zoning{}) && !OwnsAnything() {
		return nil, nil
	}
	return s.run(ctx, func(r *run) {
		r.syncBindings(want)
		r.syncPolicy(acceptRules(want))
	})
}

// Reset removes all that we have put in firewalld's configuration, and returns it.
func (s Syncer) Reset(ctx context.Context) ([]model.Drift, error) {
	if !OwnsAnything() {
		return nil, nil
	}
	return s.run(ctx, func(r *run) {
		r.syncBindings(model.Zoning{})
		r.removePolicy()
	})
}

// run is one comparison.
type run struct {
	Syncer
	*bus
	owned owned
	drift []model.Drift
	// refused holds the failures that leave the bus usable.
	refused error
}

func (s Syncer) run(ctx context.Context, work func(*run)) ([]model.Drift, error) {
	owned, err := loadOwned()
	if err != nil {
		return nil, err
	}
	b, disconnect := connect(ctx)
	defer disconnect()
	r := &run{Syncer: s, bus: b, owned: owned}
	work(r)
	return r.drift, errors.Join(r.refused, r.err)
}

// mayWrite reports whether this is no dry run, and every question so far has been answered.
func (r *run) mayWrite() bool { return !r.DryRun && r.err == nil }

// change notes a difference and mends it, unless an answer that it rests on is missing.
func (r *run) change(what string, mend func() error) {
	if r.err != nil {
		return
	}
	r.drift = append(r.drift, model.Drift{Kind: model.FirewalldDrift, What: what})
	if r.DryRun {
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
