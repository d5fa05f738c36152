package clusteripam

import (
	"math/rand/v2"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/nomad"
)

// Network is this node's view of one pool.
type Network struct {
	pool.Node
	Config *Config
	Nomad  *nomad.Client
}

// Open prepares to talk to Nomad. It sends nothing.
func Open(c *Config) (*Network, error) {
	if err := c.checkConnection(); err != nil {
		return nil, err
	}
	client, err := nomad.New(c.Nomad)
	if err != nil {
		return nil, err
	}
	//nolint:gosec // this only spreads load
	shared := &pool.Pool{Cluster: client, Network: c.Network, Rand: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))}
	return &Network{Node: pool.Node{Pool: shared, Journal: c.Journal}, Config: c, Nomad: client}, nil
}
