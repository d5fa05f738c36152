// Package overlay makes the host's tunnels, routes and routing rules match its cluster networks.
//
// Each peer's subnet has one route: to the peer's own address if that is on the same link, and
// otherwise through the network's VXLAN link. There a permanent neighbour entry gives the peer's
// MAC, and an FDB entry its address, so nothing is ever flooded, asked for or learnt.
package overlay

import (
	"errors"
	"fmt"

	"nomad-bridge-cni/internal/model"
)

// Report is what a comparison found.
type Report struct {
	Drift []model.Drift
	Err   error
}

// Syncer compares the host with the meshes. It goes on past errors.
type Syncer struct{ DryRun bool }

// Prune removes the tunnels that are not as any mesh needs them. It must come before the
// rules that guard them change.
func (s Syncer) Prune(want []model.Mesh) Report {
	r := run{Syncer: s}
	r.pruneTunnels(want)
	return r.Report
}

// Sync does the rest, and needs those rules.
func (s Syncer) Sync(want []model.Mesh) Report {
	r := run{Syncer: s}
	var ways []way
	var cleanUp []func()
	for _, m := range want {
		w := r.wayOf(m)
		// With a route and no neighbour entry, the kernel would solicit.
		ways, cleanUp = append(ways, w), append(cleanUp, r.addNeighbours(w))
	}
	r.routes(ways)
	r.rules(want)
	for _, removeStale := range cleanUp {
		removeStale()
	}
	return r.Report
}

// run is one comparison.
type run struct {
	Syncer
	Report
}

// change notes a difference and mends it. It reports whether it is now mended.
func (r *run) change(what string, mend func() error) bool {
	r.Drift = append(r.Drift, model.Drift{Kind: model.LinkDrift, What: what})
	return !r.DryRun && !r.fail(what, mend())
}

// changeAll is change for a list that may have thousands of items. Only the first failure counts.
func changeAll[T any](r *run, items []T, describe func(T) string, mend func(T) error) {
	if len(items) == 0 {
		return
	}
	what := describe(items[0])
	if len(items) > 1 {
		what += fmt.Sprintf(", and %d more like it", len(items)-1)
	}
	r.Drift = append(r.Drift, model.Drift{Kind: model.LinkDrift, What: what})
	for i, failed := 0, false; i < len(items) && !r.DryRun; i++ {
		if err := mend(items[i]); !failed {
			failed = r.fail(describe(items[i]), err)
		}
	}
}

func (r *run) fail(what string, err error) bool {
	if err != nil {
		r.Err = errors.Join(r.Err, fmt.Errorf("%s: %w", what, err))
	}
	return err != nil
}
