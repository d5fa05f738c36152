// Package pool shares address ranges between nodes through a store that offers
// check-and-set on single variables, and nothing more.
//
// It assumes that any write may fail and still be applied, at once or much later,
// and that any read may be out of date. Four rules give each address one owner:
//
//  1. An address's owner is written in one place only: its block.
//  2. Every write is a check-and-set, and no variable is ever deleted. So once a
//     variable has been written, all older writes to it are void for good.
//  3. Only a write that is known to have succeeded proves anything.
//  4. A node notes each block in its journal before it writes there. To give a claim
//     up, it writes to each of them, whether the claim shows there or not.
package pool

import (
	"context"
	"errors"
	"math/rand/v2"
)

// ErrConflict says that a variable no longer has the index that a write expected.
// The cause may be an earlier copy of that same write.
var ErrConflict = errors.New("the variable has changed")

// Variable is one version of a Nomad Variable. Index is 0 if it does not exist.
type Variable struct {
	Items map[string]string
	Index uint64
}

// Cluster is what a pool needs of Nomad.
type Cluster interface {
	Read(ctx context.Context, path string) (Variable, error)
	// Write stores v.Items if the variable is still at v.Index, and returns its new
	// index. After any error but ErrConflict, the write may yet be applied.
	Write(ctx context.Context, path string, v Variable) (uint64, error)
	// List returns the index of each variable whose path starts with prefix.
	List(ctx context.Context, prefix string) (map[string]uint64, error)
	// State returns the state of one allocation.
	State(ctx context.Context, id string) (State, error)
}

// State is what Nomad knows of an allocation.
type State string

// No state proves that an address is free. Only the holder's own node can see that.
const (
	// Running covers one that is starting, or whose tasks are still being stopped.
	Running State = "running"
	// Stopped is the report of the allocation's own client that every task has ended.
	// The interface answers until the DEL, which a client that restarts meanwhile never sends.
	Stopped State = "stopped"
	// Disconnected is one on a silent node, which may resume it.
	Disconnected State = "disconnected"
	// Lost is one that the servers have given up on. Its node may still run it.
	Lost State = "lost"
	// Forgotten is one that the servers do not show. They collect lost allocations
	// as well as stopped ones, and hide those that the token may not read.
	Forgotten State = "forgotten"
)

// Pool is one network's addresses. It is not safe for concurrent use.
type Pool struct {
	Cluster Cluster
	// Network is the name of the CNI network.
	Network string
	// Rand spreads nodes over the blocks and their retries over time.
	Rand *rand.Rand
}
