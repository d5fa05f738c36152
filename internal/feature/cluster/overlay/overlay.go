package overlay

import (
	"context"
	"fmt"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// Prune returns the syncer that removes the tunnels that are not as any mesh needs them. It must
// run before the rules that guard them change.
func Prune(meshes []topology.Mesh) model.Syncer {
	var want pruner
	for _, m := range meshes {
		want = append(want, topology.Mesh{Membership: m.Membership}) // a tunnel does not depend on the peers
	}
	return want
}

type pruner []topology.Mesh

func (p pruner) Diff(context.Context) model.Report  { return p.sync(&run{DryRun: true}) }
func (p pruner) Apply(context.Context) model.Report { return p.sync(&run{}) }

func (p pruner) sync(r *run) model.Report {
	r.pruneTunnels(p)
	return r.Report
}

// Routes returns the syncer of the tunnels and of the routes to the peers. It needs those rules.
func Routes(meshes []topology.Mesh) model.Syncer { return router(meshes) }

type router []topology.Mesh

func (want router) Diff(context.Context) model.Report  { return want.sync(&run{DryRun: true}) }
func (want router) Apply(context.Context) model.Report { return want.sync(&run{}) }

func (want router) sync(r *run) model.Report {
	var ways []way
	var cleanUp []func()
	for _, m := range want {
		w := r.wayOf(m)
		ways = append(ways, w)
		// With a route and no neighbour entry, the kernel would solicit.
		cleanUp = append(cleanUp, r.addNeighbours(w))
	}
	r.routes(ways)
	r.rules(want)
	for _, removeStale := range cleanUp {
		removeStale()
	}
	return r.Report
}

// Links names those that a network's routes lead through.
func Links(m topology.Membership) []string {
	if m.Tunnel == topology.TunnelNever {
		return []string{m.Interface}
	}
	return []string{m.Interface, topology.TunnelLink(m.Network)}
}

// run is one comparison.
type run struct {
	model.Report
	DryRun bool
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
		r.Fail(model.Failure{Area: model.InFeatureLinks}, fmt.Errorf("%s: %w", what, err))
	}
	return err != nil
}
