package member

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// backoff spaces the attempts after a failure, at random, so that the nodes do not all retry at once.
type backoff struct {
	failures int
	// eager keeps the pauses short whatever the fault is.
	eager bool
}

// after returns the pause after an attempt, which is 0 for a success.
func (b *backoff) after(err error) time.Duration {
	if err == nil {
		b.failures = 0
		return 0
	}
	// Most faults last until the operator acts, but an outage may end at any moment.
	pauses := pace.Backoff{First: 100 * time.Millisecond, Longest: 15 * time.Second}
	if b.eager || errors.Is(err, nomad.ErrUnreachable) {
		pauses.Longest = 2 * time.Second
	}
	pause := pauses.Pause(b.failures)
	b.failures++
	return pause/2 + rand.N(pause/2) //nolint:gosec // this only spreads load
}

// blockingQuery waits until the servers' index has passed after, or not at all for 0. It returns
// the index to wait for next time, and how long to rest before that.
type blockingQuery func(client *nomad.Client, after uint64) (index uint64, rest time.Duration, err error)

// repeat runs a query until ctx ends. After an error, which failed gets, it connects anew.
func repeat(ctx context.Context, c *cluster.Settings, query blockingQuery, failed func(error)) {
	repeatWith(ctx, backoff{}, c, query, failed)
}

func repeatWith(ctx context.Context, retry backoff, c *cluster.Settings, query blockingQuery, failed func(error)) {
	for ctx.Err() == nil {
		err := repeatUntilError(ctx, c, query, &retry)
		if ctx.Err() != nil {
			return
		}
		failed(err)
		pace.Sleep(ctx, retry.after(err))
	}
}

func repeatUntilError(ctx context.Context, c *cluster.Settings, query blockingQuery, retry *backoff) error {
	client, err := connect(c)
	if err != nil {
		return err
	}
	defer client.Close()
	var after uint64
	for ctx.Err() == nil {
		index, rest, err := query(client, after)
		if err != nil {
			return err
		}
		after = index
		retry.failures = 0
		pace.Sleep(ctx, rest)
	}
	return ctx.Err()
}

func send[T any](ctx context.Context, to chan<- T, value T) {
	select {
	case <-ctx.Done():
	case to <- value:
	}
}

// restAmong returns the pause after an answer that has brought news. It grows with the peers, so that
// the servers' load has a bound however often the cluster changes: 500 requests a second, or
// 1.25 from each node if that is more.
func restAmong(peers int) time.Duration {
	return min(10*time.Millisecond+time.Duration(peers)*2*time.Millisecond, 800*time.Millisecond)
}

// journalWait is how long a query waits for the journal. A restored snapshot ends no query, so that
// is how long it can go unnoticed.
const journalWait = 4 * time.Second

// journalOrError is the journal, or why it cannot be read.
type journalOrError struct {
	journal registry.Journal
	err     error
}

// followJournal sends every answer, since even an unchanged one tells of a restore if the member has seen a later.
func followJournal(ctx context.Context, n *config.Network, peers *atomic.Int64, to chan<- journalOrError) {
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		client.Wait = journalWait
		journal, index, err := Registry(client, n).AwaitJournal(ctx, after)
		if err == nil {
			send(ctx, to, journalOrError{journal: journal})
		}
		return index, restAmong(int(peers.Load())), err
	}
	// Rebuilt servers refuse the old token. Once it is replaced, a new node waits only three seconds for this one.
	repeatWith(ctx, backoff{eager: true}, cluster.SettingsOf(n), query, func(err error) { send(ctx, to, journalOrError{err: err}) })
}

// blockingList is a method of the registry that waits for the indexes of some variables.
type blockingList[Indexes any] func(r registry.Registry, ctx context.Context, after uint64) (Indexes, uint64, error)

// followIndexes sends the indexes whenever one has changed, and after each new connection.
func followIndexes[Indexes ~map[string]uint64](
	ctx context.Context, n *config.Network, peers *atomic.Int64, list blockingList[Indexes], to chan<- Indexes,
) {
	var last Indexes
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		indexes, index, err := list(Registry(client, n), ctx, after)
		if err != nil {
			return 0, 0, err
		}
		// A list does not block if any variable has been written since the last. On busy servers it
		// would never get to block again after a rest. A list of nothing ends at any write, and must rest.
		unchanged := after != 0 && maps.Equal(indexes, last)
		if unchanged && len(indexes) > 0 {
			return index, 0, nil
		}
		if !unchanged {
			last = indexes
			send(ctx, to, indexes)
		}
		return index, restAmong(int(peers.Load())), nil
	}
	repeat(ctx, cluster.SettingsOf(n), query, reportedElsewhere)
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
