package overlay

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// run is one Diff or Apply of a syncer, and collects its report.
type run struct {
	model.Report
	dryRun bool
}

// change notes a difference and, unless this is a dry run, mends it. It reports whether it is now mended.
func (r *run) change(what string, mend func() error) (mended bool) {
	r.noteDrift(what)
	if r.dryRun {
		return false
	}
	err := mend()
	r.fail(what, err)
	return err == nil
}

// changeAll is change for a list that may have thousands of items, all in the same state, such as
// "missing". It tries to mend each, but notes only one difference and the first failure.
func changeAll[T any](r *run, items []T, name func(T) string, state string, mend func(T) error) {
	if len(items) == 0 {
		return
	}
	what := name(items[0]) + " is " + state
	if len(items) > 1 {
		what += fmt.Sprintf(", and %d more like it", len(items)-1)
	}
	r.noteDrift(what)
	if r.dryRun {
		return
	}
	failed := false
	for _, item := range items {
		err := mend(item)
		if err != nil && !failed {
			failed = true
			r.fail(name(item)+" is "+state, err)
		}
	}
}

func (r *run) noteDrift(what string) {
	r.Drift = append(r.Drift, model.Drift{Kind: model.LinkDrift, What: what})
}

// fail notes a failure, unless err is nil.
func (r *run) fail(what string, err error) {
	if err != nil {
		r.Fail(model.Failure{Area: model.InFeatureLinks}, fmt.Errorf("%s: %w", what, err))
	}
}

// differ returns the items to write and those to delete. Writing an item replaces the one with the
// same key, so only those whose keys are not wanted at all are stale. It overwrites have.
func differ[T, K comparable](want, have []T, key func(T) K) (missing, stale []T) {
	present := make(map[T]bool, len(have))
	for _, item := range have {
		present[item] = true
	}
	wanted := make(map[K]bool, len(want))
	for _, item := range want {
		wanted[key(item)] = true
		if !present[item] {
			missing = append(missing, item)
		}
	}
	stale = slices.DeleteFunc(have, func(item T) bool { return wanted[key(item)] })
	return missing, stale
}

// distinct returns the first item with each key. It overwrites items.
func distinct[T any, K comparable](items []T, key func(T) K) []T {
	seen := make(map[K]bool, len(items))
	return slices.DeleteFunc(items, func(item T) bool {
		repeated := seen[key(item)]
		seen[key(item)] = true
		return repeated
	})
}
