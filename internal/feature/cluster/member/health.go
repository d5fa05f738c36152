package member

import (
	"errors"
	"fmt"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// subject is what the agent's /healthz calls a network.
func subject(network string) string { return "cluster network " + network }

// setHealth passes a network's status on to /healthz.
func setHealth(a duty.Agent, s cluster.Status) { a.SetHealth(subject(s.Network), healthOf(s)) }

// healthOf fails if the node can start no container, or will learn of no change until an operator acts.
// Servers that are down are no fault of a node that has its subnet.
func healthOf(s cluster.Status) error {
	switch {
	case !s.Joined && len(s.Problems) == 0:
		return errors.New("this node has no subnet yet")
	case !s.Joined:
		return fmt.Errorf("this node has no subnet: %w", s.Problems[0])
	}
	for _, p := range s.Problems {
		if p.Kind == topology.AccessProblem {
			return p
		}
	}
	return nil
}
