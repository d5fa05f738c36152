package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// Agreed returns the cluster's settings, or nil if it has none yet.
//
// Call it before any list. It fails if the token may not read the variables, where a list
// would just come back empty.
func (r Registry) Agreed(ctx context.Context) (*topology.Cluster, error) {
	agreed, index, err := nomad.Load[topology.Cluster](ctx, r.Store, r.settingsPath())
	if fault, malformed := errors.AsType[nomad.FormatError](err); malformed {
		return nil, unreadable(fault, "and the next agent to look writes it anew")
	}
	if err != nil || index == 0 {
		return nil, err
	}
	return &agreed, nil
}

// Agree fails unless the cluster has the registry's settings. If it has none, it gets them,
// provided that they leave every node its subnets.
func (r Registry) Agree(ctx context.Context) error {
	agreed, err := r.Agreed(ctx)
	switch {
	case err != nil:
		return err
	case agreed == nil:
		return r.propose(ctx)
	case agreed.Equal(r.Cluster):
		return nil
	}
	fix := fmt.Sprintf("use the same configuration on every node, or to change it for all, run `nomad var purge %s`", r.settingsPath())
	return cluster.Problemf(cluster.SettingsProblem, fix,
		"this node's configuration differs from the cluster's: %s", differences(r.Cluster, *agreed))
}

// propose creates the cluster's settings. If another node is faster, it compares with those.
func (r Registry) propose(ctx context.Context) error {
	if err := r.checkClaims(ctx); err != nil {
		return err
	}
	_, err := nomad.Replace(ctx, r.Store, r.settingsPath(), r.Cluster, 0)
	if errors.Is(err, nomad.ErrConflict) {
		return r.Agree(ctx)
	}
	return err
}

// checkClaims fails if a node holds subnets that the ranges do not have. Another node could
// otherwise claim one that overlaps them.
func (r Registry) checkClaims(ctx context.Context) error {
	const fix = "ranges in use can only be widened, so put them back, and release every node before any other change"
	listed, err := r.Store.List(ctx, r.nodesDir())
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(slices.Sorted(maps.Keys(listed)), max(1, r.Readers)) {
		for _, found := range r.readAll(ctx, batch) {
			_, malformed := errors.AsType[nomad.FormatError](found.err)
			holds := len(found.Subnets) > 0 && !found.Released
			switch {
			case malformed: // The directory reports it.
			case found.err != nil:
				return found.err
			case holds && !r.Fits(found.Subnets):
				return cluster.Problemf(cluster.SettingsProblem, fix,
					"cluster.ranges %v leave no place for %.200s of node %.64q", r.Ranges, fmt.Sprint(found.Subnets), found.Name)
			}
		}
	}
	return nil
}

func differences(ours, theirs topology.Cluster) string {
	var all []string
	for _, setting := range []struct{ key, here, there string }{
		{"cluster.ranges", fmt.Sprint(ours.Ranges), fmt.Sprint(theirs.Ranges)},
		{"cluster.tunnel", string(ours.Tunnel), string(theirs.Tunnel)},
		{"cluster.vni", fmt.Sprint(ours.VNI), fmt.Sprint(theirs.VNI)},
		{"cluster.port", fmt.Sprint(ours.Port), fmt.Sprint(theirs.Port)},
	} {
		if setting.here != setting.there {
			all = append(all, fmt.Sprintf("%s is %s here and %.200s there", setting.key, setting.here, setting.there))
		}
	}
	return strings.Join(all, ", ")
}
