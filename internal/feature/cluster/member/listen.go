package member

import (
	"context"
	"sync"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// connector returns what opens each new connection of a loop.
func connector(c *cluster.Settings) nomad.Connect {
	return func() (*nomad.Client, error) { return connect(c) }
}

// repeat runs a query until ctx ends. After an error, which failed gets, it connects anew.
func repeat(ctx context.Context, c *cluster.Settings, query nomad.BlockingQuery, failed func(error)) {
	nomad.Repeat(ctx, connector(c), nomad.Retry{}, query, failed)
}

func send[T any](ctx context.Context, to chan<- T, value T) {
	select {
	case <-ctx.Done():
	case to <- value:
	}
}

// journalOrError is the journal, or why it cannot be read.
type journalOrError struct {
	journal registry.Journal
	err     error
}

// listener and the three methods after it run beside the member's goroutine.
func (m *member) listener() journal.Listener {
	peers := func() int { return int(m.peerCount.Load()) }
	return journal.Listener{Connect: connector(m.settings()), Dir: registry.Dir(m.config.Name), Peers: peers}
}

func (m *member) followJournal(ctx context.Context, to chan<- journalOrError) {
	journal.ListenToJournal(ctx, m.listener(), func(j registry.Journal, err error) { send(ctx, to, journalOrError{j, err}) })
}

func (m *member) followMarkers(ctx context.Context, to chan<- journal.Markers) {
	m.listener().ListenToMarkers(ctx, func(markers journal.Markers) { send(ctx, to, markers) })
}

func (m *member) followConfirmations(ctx context.Context, to chan<- registry.Confirmations) {
	list := func(client *nomad.Client, after uint64) (registry.Confirmations, uint64, error) {
		return Registry(client, m.config.Network).AwaitConfirmations(ctx, after)
	}
	journal.ListenToIndexes(ctx, m.listener(), list, func(all registry.Confirmations) { send(ctx, to, all) })
}

// reportedElsewhere takes the errors of a query beside followJournal, which meets and reports the same faults.
func reportedElsewhere(error) {}

// watches are goroutines that end together.
type watches struct {
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// restart ends those that run, and starts these.
func (w *watches) restart(ctx context.Context, all ...func(context.Context)) {
	w.stop()
	ctx, w.cancel = context.WithCancel(ctx)
	for _, watch := range all {
		w.running.Go(func() { watch(ctx) })
	}
}

func (w *watches) stop() {
	if w.cancel != nil {
		w.cancel()
		w.running.Wait()
		w.cancel = nil
	}
}

// runWhile starts or ends one watch.
func (w *watches) runWhile(ctx context.Context, needed bool, watch func(context.Context)) {
	switch {
	case !needed:
		w.stop()
	case w.cancel == nil:
		w.restart(ctx, watch)
	}
}

// ownWatch follows this node's own variable, since whoever purges or overwrites it announces nothing.
type ownWatch struct {
	// indexes gets each new index of the variable, which is 0 if that is gone.
	indexes chan uint64
	// path is empty while nothing is watched.
	path string
	watches
}

// follow ends the present watch, unless it is on that path. An empty path starts no other.
func (w *ownWatch) follow(ctx context.Context, c *cluster.Settings, path string) {
	if path == w.path {
		return
	}
	w.stop()
	w.path = path
	if path != "" {
		w.restart(ctx, func(ctx context.Context) { followVariable(ctx, c, path, w.indexes) })
	}
}

// renew starts the present watch again, over a new connection.
func (w *ownWatch) renew(ctx context.Context, c *cluster.Settings) {
	path := w.path
	w.follow(ctx, c, "")
	w.follow(ctx, c, path)
}

func followVariable(ctx context.Context, c *cluster.Settings, path string, indexes chan<- uint64) {
	const rest = time.Second
	var last uint64
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		v, index, err := client.AnyServer().AwaitVariable(ctx, path, after)
		if err == nil && (after == 0 || v.Index != last) {
			last = v.Index
			send(ctx, indexes, last)
		}
		return index, rest, err
	}
	repeat(ctx, c, query, reportedElsewhere)
}
