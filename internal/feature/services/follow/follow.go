package follow

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

// patience is how long Nomad has for an answer that does not block.
const patience = 15 * time.Second

// Keeper takes what has been learned. Its methods must not wait.
type Keeper interface {
	// Put gives all of a service's instances. With none, Nomad no longer has the service.
	Put(name catalog.Name, instances []catalog.Instance)
	// Listed says that every service has been Put. Those that keep does not select have gone.
	Listed(keep func(catalog.Name) bool)
	// SetProblems replaces those that were set before.
	SetProblems(problems []services.Problem)
}

// Run feeds a keeper until ctx ends. The clients from connect must not repeat their requests.
func Run(ctx context.Context, connect nomad.Connect, keeper Keeper, log *slog.Logger) {
	known := newInstances(keeper)
	faults := &problems{keeper: keeper}
	keeper.SetProblems(nil) // Those of an earlier process may still stand.
	var loops sync.WaitGroup
	loops.Go(func() { (&registry{connect: connect, known: known, problems: faults, log: log}).run(ctx) })
	loops.Go(func() { findClient(ctx, known, log) })
	loops.Go(func() { (&poller{link: link{connect: connect}, known: known, problems: faults}).run(ctx) })
	loops.Go(func() { newExchange(connect, known, faults, log).run(ctx) })
	loops.Wait()
	keeper.SetProblems(nil)
}

// link is a connection that is made anew after a fault, with the token and the certificates as they are then.
type link struct {
	connect nomad.Connect
	// client is nil until open has succeeded.
	client *nomad.Client
}

func (l *link) open() error {
	if l.client != nil {
		return nil
	}
	client, err := l.connect()
	if err == nil {
		l.client = client
	}
	return err
}

func (l *link) close() {
	if l.client != nil {
		l.client.Close()
		l.client = nil
	}
}

// about returns a time between a half and one and a half of d, so that the nodes do not all act at once.
func about(d time.Duration) time.Duration {
	return d/2 + rand.N(d) //nolint:gosec // this only spreads load
}
