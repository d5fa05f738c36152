// Package registry keeps a cluster network's nodes in Nomad Variables. It knows nothing of
// the host. Below nomad-bridge-cni/NETWORK/ there are:
//
//	settings             what all nodes must agree on, written by the first
//	nodes/SHARD/SUBNET   one node: its claim, its addresses and, under a policy, its jobs
//	bells/SHARD          rewritten after each change in that shard
//	bells/call           a roll call
//	answers/SUBNET       rewritten by a node that has heard one
//
// A claim is the check-and-set that creates a node's variable, or takes over a released one.
//
// A blocking list wakes on a write to any variable, and returns a line for each that it covers.
// So agents wait on the few bells, list only a shard whose bell has rung, and read only what
// has changed in it.
package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// Root starts the path of every variable.
const Root = "nomad-bridge-cni/"

const shards = 32

// Store holds the variables.
type Store interface {
	nomad.Store
	// Put writes whatever the variable's index is, and returns the new one.
	Put(ctx context.Context, path string, items map[string]string) (uint64, error)
	// Await is List, once something may have changed since the call that returned after.
	Await(ctx context.Context, prefix string, after uint64) (indexes map[string]uint64, index uint64, err error)
}

// Registry is one network's variables.
type Registry struct {
	Store   Store
	Network string
	model.Cluster
	Rand *rand.Rand
	// Readers is how many variables may be read at once.
	Readers int
}

func (r Registry) dir() string          { return nomad.Dir(Root, r.Network) }
func (r Registry) settingsPath() string { return r.dir() + "settings" }
func (r Registry) nodesDir() string     { return r.dir() + "nodes/" }
func (r Registry) markersDir() string   { return r.dir() + "bells/" }

func shardOf(subnet netip.Prefix) string {
	return fmt.Sprintf("%02d", model.SubnetNumber(subnet)%shards)
}

// NodePath returns the variable of the node with this first subnet.
func (r Registry) NodePath(subnet netip.Prefix) string {
	return r.nodesDir() + shardOf(subnet) + "/" + nomad.Addr(subnet.Addr())
}

// Agreed returns the cluster's settings, or nil if it has none yet.
//
// A list leaves out in silence what the token may not see. This fails instead, so it comes first.
func (r Registry) Agreed(ctx context.Context) (*model.Cluster, error) {
	agreed, index, err := nomad.Load[model.Cluster](ctx, r.Store, r.settingsPath())
	if fault, ok := errors.AsType[nomad.FormatError](err); ok {
		return nil, unreadable(fault, "and the next agent to look writes it anew")
	} else if err != nil || index == 0 {
		return nil, err
	}
	return &agreed, nil
}

// Agree fails unless the cluster has the registry's settings. If it has none, it gets them,
// provided that they leave every node its subnets.
func (r Registry) Agree(ctx context.Context) error {
	agreed, err := r.Agreed(ctx)
	if err == nil && agreed == nil {
		if err := r.checkClaims(ctx); err != nil {
			return err
		}
		if _, err = nomad.Replace(ctx, r.Store, r.settingsPath(), r.Cluster, 0); errors.Is(err, nomad.ErrConflict) {
			return r.Agree(ctx)
		}
	}
	if err != nil || agreed == nil || agreed.Equal(r.Cluster) {
		return err
	}
	return cluster.Problemf(cluster.SettingsProblem,
		fmt.Sprintf("use the same configuration on every node, or to change it for all, run `nomad var purge %s`", r.settingsPath()),
		"this node's configuration differs from the cluster's: %s", differences(r.Cluster, *agreed))
}

// checkClaims fails if a node holds subnets that the ranges do not have. Another node could
// otherwise claim one that overlaps them.
func (r Registry) checkClaims(ctx context.Context) error {
	listed, err := r.Store.List(ctx, r.nodesDir())
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(slices.Sorted(maps.Keys(listed)), max(1, r.Readers)) {
		for _, found := range r.readAll(ctx, batch) {
			switch _, malformed := errors.AsType[nomad.FormatError](found.err); {
			case malformed: // the directory reports it
			case found.err != nil:
				return found.err
			case len(found.Subnets) > 0 && !found.Released && !r.Fits(found.Subnets):
				return cluster.Problemf(cluster.SettingsProblem, "ranges in use can only be widened, so put them back, and release every node before any other change",
					"cluster.ranges %v leave no place for %.200s of node %.64q", r.Ranges, fmt.Sprint(found.Subnets), found.Name)
			}
		}
	}
	return nil
}

func differences(ours, theirs model.Cluster) string {
	var all []string
	for _, d := range [][3]string{
		{"cluster.ranges", fmt.Sprint(ours.Ranges), fmt.Sprint(theirs.Ranges)},
		{"cluster.tunnel", string(ours.Tunnel), string(theirs.Tunnel)},
		{"cluster.vni", fmt.Sprint(ours.VNI), fmt.Sprint(theirs.VNI)},
		{"cluster.port", fmt.Sprint(ours.Port), fmt.Sprint(theirs.Port)},
		{"policyFile", setOrNot(ours.Policy), setOrNot(theirs.Policy)},
	} {
		if d[1] != d[2] {
			all = append(all, fmt.Sprintf("%s is %s here and %.200s there", d[0], d[1], d[2]))
		}
	}
	return strings.Join(all, ", ")
}

func setOrNot(set bool) string {
	if set {
		return "set"
	}
	return "not set"
}

// unreadable takes the words that follow the advice to purge the variable.
func unreadable(fault nomad.FormatError, afterPurge string) cluster.Problem {
	if _, err := strconv.Atoi(fault.Version); fault.Err == nil && err == nil {
		return cluster.Problemf(cluster.VariableProblem, "upgrade this node", "variable %s has the later format %.20s", fault.Path, fault.Version)
	}
	cause := "is not one of ours"
	if fault.Err != nil {
		cause = fmt.Sprintf("is damaged: %.200s", fault.Err)
	}
	return unusable(fault.Path, cause, afterPurge)
}

func unusable(path, cause, afterPurge string) cluster.Problem {
	return cluster.Problemf(cluster.VariableProblem, fmt.Sprintf("run `nomad var purge %s` %s", path, afterPurge), "variable %s %s", path, cause)
}

// MarkChanged tells every agent that the variable of a node with this first subnet has changed.
func (r Registry) MarkChanged(ctx context.Context, subnet netip.Prefix) error {
	_, err := r.touch(ctx, r.markersDir()+shardOf(subnet), map[string]string{})
	return err
}

// touch writes a variable so that its index rises, which it need not for the same items.
func (r Registry) touch(ctx context.Context, path string, items map[string]string) (uint64, error) {
	items["nonce"] = strconv.FormatUint(r.Rand.Uint64(), 36)
	return r.Store.Put(ctx, path, items)
}

// Markers is the index of each bell, by its name.
type Markers map[string]uint64

// AwaitMarkers returns once a bell may have rung since the call that returned after. For 0 it
// does not wait. It may run beside any other call.
func (r Registry) AwaitMarkers(ctx context.Context, after uint64) (Markers, uint64, error) {
	indexes, index, err := r.Store.Await(ctx, r.markersDir(), after)
	bells := Markers{}
	for path, rung := range indexes {
		bells[strings.TrimPrefix(path, r.markersDir())] = rung
	}
	return bells, index, err
}
