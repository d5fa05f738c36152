package registry

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// Root starts the path of every variable.
const Root = "nomad-bridge-cni/"

// shards is how many folders the nodes are spread over. Each has one change marker.
const shards = 32

// Store holds the variables.
type Store interface {
	nomad.Store
	// Put writes whatever the variable's index is, and returns the new one.
	Put(ctx context.Context, path string, items map[string]string) (uint64, error)
	// Await is List, once something may have changed since the call that returned the index after.
	Await(ctx context.Context, prefix string, after uint64) (indexes map[string]uint64, index uint64, err error)
	// AwaitVariable is the same for Read.
	AwaitVariable(ctx context.Context, path string, after uint64) (v nomad.Variable, index uint64, err error)
}

// Registry is one network's variables.
type Registry struct {
	// Store is answered by the leader. AnyServer is the same store as any server has it, which may lag.
	// If it is nil, Store stands in.
	Store, AnyServer Store
	Network          string
	topology.Cluster
	Rand *rand.Rand
	// Readers is how many variables may be read at once.
	Readers int
}

func (r Registry) anyServer() Store { return cmp.Or(r.AnyServer, r.Store) }

func (r Registry) dir() string          { return nomad.Dir(Root, r.Network) }
func (r Registry) settingsPath() string { return r.dir() + "settings" }
func (r Registry) nodesDir() string     { return r.dir() + "nodes/" }
func (r Registry) markersDir() string   { return r.dir() + "bells/" }

func shardOf(subnet netip.Prefix) string {
	return fmt.Sprintf("%02d", topology.SubnetNumber(subnet)%shards)
}

// NodePath returns the variable of the node with this first subnet.
func (r Registry) NodePath(subnet netip.Prefix) string {
	return r.nodesDir() + shardOf(subnet) + "/" + nomad.Addr(subnet.Addr())
}

// unreadable describes a variable that cannot be decoded. afterPurge follows the advice to purge it.
func unreadable(fault nomad.FormatError, afterPurge string) cluster.Problem {
	_, versionErr := strconv.Atoi(fault.Version)
	if fault.Err == nil && versionErr == nil {
		return cluster.Problemf(cluster.VariableProblem, "upgrade this node",
			"variable %s has the later format %.20s", fault.Path, fault.Version)
	}
	cause := "is not one of ours"
	if fault.Err != nil {
		cause = fmt.Sprintf("is damaged: %.200s", fault.Err)
	}
	return unusable(fault.Path, cause, afterPurge)
}

func unusable(path, cause, afterPurge string) cluster.Problem {
	fix := fmt.Sprintf("run `nomad var purge %s` %s", path, afterPurge)
	return cluster.Problemf(cluster.VariableProblem, fix, "variable %s %s", path, cause)
}
