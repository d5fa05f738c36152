package serve

import (
	"context"
	"sync"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/follow"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/local"
)

var _ nomad.User = Feature{}

// UseNomad implements nomad.User.
func (f Feature) UseNomad(flags *nomad.Config) { f.access.flags = flags }

// followNomad returns the task that feeds the keeper.
func (f Feature) followNomad(a duty.Agent) task {
	return func(ctx context.Context, c services.Config) error {
		connect := func() (*nomad.Client, error) {
			way := f.access.choose(a, c.Settings)
			way.Once = true
			if err := way.CheckAddress(); err != nil {
				return nil, err
			}
			return nomad.New(way)
		}
		follow.Run(ctx, connect, f.keeper, a.Log)
		return nil
	}
}

// access has the ways to Nomad that serve if the key names none.
type access struct {
	// flags is the agent's own, or nil. It is set before any duty starts.
	flags *nomad.Config

	mu sync.Mutex
	// borrowed is the last that was found in another feature's settings, or nil. It outlasts a faulty conflist.
	borrowed *nomad.Config
}

// choose returns the key's own way, or else a cluster network's, or else the agent's, or else the default.
func (w *access) choose(a duty.Agent, s services.Settings) nomad.Config {
	if s.Nomad != nil {
		return nomad.ConfigOf(services.Key, *s.Nomad)
	}
	if borrowed := w.borrow(a); borrowed != nil {
		return *borrowed
	}
	if w.flags != nil {
		return *w.flags
	}
	return nomad.ConfigOf(services.Key, config.NomadAPI{Address: "http://127.0.0.1:4646"})
}

func (w *access) borrow(a duty.Agent) *nomad.Config {
	w.mu.Lock()
	defer w.mu.Unlock()
	where := a.Locate()
	files, _ := where.Conflists() // Those that can be read will do.
	for _, source := range reconcile.Implementing[local.Source](a.Features) {
		if ways := source.NomadConfigs(files, where); len(ways) > 0 {
			w.borrowed = &ways[0]
			break
		}
	}
	return w.borrowed
}
