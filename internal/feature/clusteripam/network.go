package clusteripam

import (
	"log/slog"
	"math/rand/v2"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// Network is this node's view of one pool.
type Network struct {
	pool.Node
	Config *Config
	Nomad  *nomad.Client
	// Log receives what went wrong without failing the work.
	Log *slog.Logger

	lan *lan
}

// Open prepares to talk to Nomad. It sends nothing.
func Open(c *Config, log *slog.Logger) (*Network, error) {
	if err := c.checkConnection(); err != nil {
		return nil, err
	}
	client, err := nomad.New(c.Nomad)
	if err != nil {
		return nil, err
	}
	//nolint:gosec // this only spreads load
	shared := &pool.Pool{Cluster: client, Network: c.Network, Rand: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))}
	n := &Network{Node: pool.Node{Pool: shared, Journal: c.Journal}, Config: c, Nomad: client, Log: log, lan: newLAN(c, log)}
	n.LAN = n.lan
	return n, nil
}

func tolerate(log *slog.Logger, what string, err error) {
	if err != nil {
		log.Warn(what, "error", cnierr.Message(err))
	}
}
