package pool

import (
	"context"
	"math/rand/v2"

	"nomad-bridge-cni/internal/nomad"
)

// Cluster is what a pool needs of Nomad.
type Cluster interface {
	nomad.Store
	// State returns the state of one allocation.
	State(ctx context.Context, id string) (nomad.State, error)
}

// Pool is one network's addresses. It is not safe for concurrent use.
type Pool struct {
	Cluster Cluster
	// Network is the name of the CNI network.
	Network string
	// Rand spreads nodes over the blocks and their retries over time.
	Rand *rand.Rand
}
