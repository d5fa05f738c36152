package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// Settings is what the settings' variable holds.
type Settings struct {
	topology.Cluster
	// Revision counts the changes since the cluster was founded. Unlike Nomad's index, it shows that
	// a restored snapshot has brought earlier settings back. Release 1.1.0 ignores it.
	Revision uint64 `json:"revision,omitempty"`
	// Index is the variable's, or 0 if these have not come from there.
	Index uint64 `json:"-"`
}

// Agreed returns the cluster's settings, or nil if it has none yet.
//
// Call it before any list. It fails if the token may not read the variables, where a list
// would just come back empty.
func (r Registry) Agreed(ctx context.Context) (*Settings, error) {
	const afterPurge = "and reload the agent of a node that has a subnet, which writes it anew"
	agreed, index, err := nomad.Load[Settings](ctx, r.Store, r.settingsPath())
	if fault, malformed := errors.AsType[nomad.FormatError](err); malformed {
		return nil, unreadable(fault, afterPurge)
	}
	if err != nil || index == 0 {
		return nil, err
	}
	if err := agreed.CheckRanges(); err != nil {
		return nil, unusable(r.settingsPath(), fmt.Sprintf("is damaged: %.200s", err), afterPurge)
	}
	agreed.Index = index
	return &agreed, nil
}

// PutSettings replaces the variable if it is still at s.Index, and returns s with the new index.
func (r Registry) PutSettings(ctx context.Context, s Settings) (Settings, error) {
	index, err := nomad.Replace(ctx, r.Store, r.settingsPath(), s, s.Index)
	s.Index = index
	return s, err
}

// Found gives a cluster that has no settings those of the registry. It fails if a node holds subnets, since
// the settings are then merely lost, and that node knows them.
func (r Registry) Found(ctx context.Context) (Settings, error) {
	holder, err := r.firstHolder(ctx, func(topology.Node) bool { return true })
	if err != nil {
		return Settings{}, err
	}
	if holder != nil {
		const fix = "reload the agent of a node that has a subnet, which writes it anew, or release every node"
		return Settings{}, topology.Problemf(topology.SettingsProblem, fix,
			"variable %s is missing, though node %.64q has %.200s", r.settingsPath(), holder.Name, fmt.Sprint(holder.Subnets))
	}
	return r.PutSettings(ctx, Settings{Cluster: r.Cluster})
}

// CheckClaims fails if a node holds subnets that some settings have no place for. Under those, another node
// could claim subnets that overlap them.
func (r Registry) CheckClaims(ctx context.Context, c topology.Cluster) error {
	misfit, err := r.firstHolder(ctx, func(n topology.Node) bool { return !c.Fits(n.Subnets) })
	if misfit == nil {
		return err
	}
	const fix = "stop the agent on whichever of the two has the wrong ranges, and release that node"
	return topology.Problemf(topology.SettingsProblem, fix,
		"this node's ranges %v leave no place for %.200s of node %.64q", c.Ranges, fmt.Sprint(misfit.Subnets), misfit.Name)
}

// CheckReleased fails unless a node has been released from its subnets, which some settings have no place for.
// The nodes never agree on such settings while it holds them, so those cannot be right.
func (r Registry) CheckReleased(ctx context.Context, n topology.Node, c topology.Cluster) error {
	found := r.read(ctx, r.NodePath(n.Subnets[0]))
	_, malformed := errors.AsType[nomad.FormatError](found.err)
	if found.err != nil && !malformed {
		return found.err
	}
	isAnothers := found.ID != "" && found.ID != n.ID
	if found.Released || isAnothers {
		return nil
	}
	fix := fmt.Sprintf("run `nomad var purge %s` if that is wrong, and otherwise drain and release this node", r.settingsPath())
	return topology.Problemf(topology.SettingsProblem, fix, "the cluster's ranges %v leave no place for this node's %v", c.Ranges, n.Subnets)
}

// firstHolder returns a wanted node that holds subnets under any settings, or nil.
func (r Registry) firstHolder(ctx context.Context, wanted func(topology.Node) bool) (*topology.Node, error) {
	listed, err := r.Store.List(ctx, r.Channel().RecordsDir())
	if err != nil {
		return nil, err
	}
	for batch := range slices.Chunk(slices.Sorted(maps.Keys(listed)), max(1, r.Readers)) {
		for _, found := range r.readAll(ctx, batch) {
			_, malformed := errors.AsType[nomad.FormatError](found.err)
			holds := len(found.Subnets) > 0 && !found.Released
			switch {
			case malformed: // The directory reports it.
			case found.err != nil:
				return nil, found.err
			case holds && wanted(found.Node):
				return &found.Node, nil
			}
		}
	}
	return nil, nil
}
