package model

import (
	"context"
	"errors"
	"slices"
)

// Syncer holds what one part of the host should look like, and can bring that part in line.
// Both methods go on past errors, and can be repeated.
type Syncer interface {
	// Diff reports what Apply would change, and changes nothing.
	Diff(ctx context.Context) Report
	// Apply changes the host, and reports what it found wrong.
	Apply(ctx context.Context) Report
}

// Syncers is the Syncer that runs others, in order.
type Syncers []Syncer

// Diff implements Syncer.
func (all Syncers) Diff(ctx context.Context) (report Report) {
	for _, syncer := range all {
		report.Add(syncer.Diff(ctx))
	}
	return report
}

// Apply implements Syncer.
func (all Syncers) Apply(ctx context.Context) (report Report) {
	for _, syncer := range all {
		report.Add(syncer.Apply(ctx))
	}
	return report
}

// Report is what a Syncer has found.
type Report struct {
	Drift    []Drift
	Failures []Failure
	// Later is work that is too slow for the host lock. It runs once the lock is free.
	Later []Task
}

// Task is work that follows a transaction.
type Task func(ctx context.Context) Report

// Note adds a difference, unless the report has it already.
func (r *Report) Note(kind DriftKind, what string) {
	r.Drift = Union(r.Drift, Drift{Kind: kind, What: what})
}

// Fail adds the failure with err as its cause. It does nothing if err is nil.
func (r *Report) Fail(failure Failure, err error) {
	if err != nil {
		failure.Err = err
		r.Failures = append(r.Failures, failure)
	}
}

// Add adds all that another report holds.
func (r *Report) Add(other Report) {
	r.Drift = Union(r.Drift, other.Drift...)
	r.Failures = append(r.Failures, other.Failures...)
	r.Later = append(r.Later, other.Later...)
}

// Clean reports whether nothing differed and nothing failed.
func (r Report) Clean() bool { return len(r.Drift) == 0 && len(r.Failures) == 0 }

// Err returns everything that failed.
func (r Report) Err() error {
	return r.ErrOf(func(Failure) bool { return true })
}

// ErrIn returns what failed in any of the areas.
func (r Report) ErrIn(areas ...Area) error {
	return r.ErrOf(func(f Failure) bool { return slices.Contains(areas, f.Area) })
}

// ErrOf returns the errors of the failures for which selects is true.
func (r Report) ErrOf(selects func(Failure) bool) (err error) {
	for _, failure := range r.Failures {
		if selects(failure) {
			err = errors.Join(err, failure.Err)
		}
	}
	return err
}
