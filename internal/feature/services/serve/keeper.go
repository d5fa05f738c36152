package serve

import (
	"context"
	"sync"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
)

// Keeper takes what Nomad says of the services, and keeps it in force. Its methods are safe for concurrent
// use, and wait for no transaction.
type Keeper struct {
	agent duty.Agent
	view  catalog.View

	mu       sync.Mutex
	problems []services.Problem
}

// View returns the services that are in force.
func (k *Keeper) View() *catalog.View { return &k.view }

// Put gives a service's instances, all of them. With none, Nomad no longer has the service. The keeper owns the slice from then on.
func (k *Keeper) Put(name catalog.Name, instances []catalog.Instance) {
	k.view.Put(catalog.Service{Name: name, Instances: instances})
}

// Listed says that Nomad's whole list has been read and Put. Any other service has lost its instances, unless keep selects it.
func (k *Keeper) Listed(keep func(catalog.Name) bool) {
	for _, s := range k.view.All() {
		if !keep(s.Name) {
			k.Put(s.Name, nil)
		}
	}
	k.view.SetComplete(true)
}

// SetProblems replaces what keeps the agent from following Nomad.
func (k *Keeper) SetProblems(problems []services.Problem) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.problems = problems
}

func (k *Keeper) run(ctx context.Context, _ services.Config) error {
	<-ctx.Done()
	return nil
}
