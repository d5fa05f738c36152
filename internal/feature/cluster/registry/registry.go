package registry

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// Root starts the path of every variable.
const Root = "nomad-bridge-cni/"

// Registry is one network's variables.
type Registry struct {
	// Store is answered by the leader. AnyServer is the same store as any server has it, which may lag.
	// If it is nil, Store stands in.
	Store, AnyServer journal.Store
	Network          string
	// Dir is empty, unless Network is not known in full. It then starts the paths.
	Dir string
	topology.Cluster
	Rand *rand.Rand
	// Readers is how many variables may be read at once.
	Readers int
}

// Dir starts the path of each of a network's variables.
func Dir(network string) string { return nomad.Dir(Root, network) }

// Channel returns the variables that carry the nodes' records and their changes.
func (r Registry) Channel() journal.Channel {
	return journal.Channel{Store: r.Store, AnyServer: r.AnyServer, Dir: r.dir(), Rand: r.Rand, Readers: r.Readers}
}

func (r Registry) anyServer() journal.Store { return r.Channel().Nearest() }

func (r Registry) dir() string          { return cmp.Or(r.Dir, Dir(r.Network)) }
func (r Registry) settingsPath() string { return r.dir() + "settings" }

func keyOf(subnet netip.Prefix) journal.Key {
	return journal.KeyOf(nomad.Addr(subnet.Addr()), uint64(topology.SubnetNumber(subnet)))
}

// NodePath returns the variable of the node with this first subnet.
func (r Registry) NodePath(subnet netip.Prefix) string { return r.Channel().Path(keyOf(subnet)) }

// unreadable describes a variable that cannot be decoded. afterPurge follows the advice to purge it.
func unreadable(fault nomad.FormatError, afterPurge string) topology.Problem {
	_, versionErr := strconv.Atoi(fault.Version)
	if fault.Err == nil && versionErr == nil {
		return topology.Problemf(topology.VariableProblem, "upgrade this node",
			"variable %s has the later format %.20s", fault.Path, fault.Version)
	}
	cause := "is not one of ours"
	if fault.Err != nil {
		cause = fmt.Sprintf("is damaged: %.200s", fault.Err)
	}
	return unusable(fault.Path, cause, afterPurge)
}

func unusable(path, cause, afterPurge string) topology.Problem {
	fix := fmt.Sprintf("run `nomad var purge %s` %s", path, afterPurge)
	return topology.Problemf(topology.VariableProblem, fix, "variable %s %s", path, cause)
}
