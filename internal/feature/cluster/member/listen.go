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
type backoff struct{ failures int }

// after returns the pause after an attempt, which is 0 for a success.
func (b *backoff) after(err error) time.Duration {
	if err == nil {
		b.failures = 0
		return 0
	}
	// Most faults last until the operator acts, but an outage may end at any moment.
	pauses := pace.Backoff{First: 100 * time.Millisecond, Longest: 15 * time.Second}
	if errors.Is(err, nomad.ErrUnreachable) {
		pauses.Longest = 4 * time.Second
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
	var retry backoff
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

// markersOrError is the change markers, or why they cannot be read.
type markersOrError struct {
	markers registry.Markers
	err     error
}

// restAmong returns the pause between two looks at the markers. It grows with the peers, so that
// in a busy cluster all agents together ask no more often than in a small one.
func restAmong(peers int) time.Duration {
	return 20*time.Millisecond + time.Duration(peers)*200*time.Microsecond
}

// markersWait returns how long a query waits for the markers. A restored snapshot ends no query, so
// that is how long it can go unnoticed. It grows with the peers, as restAmong does.
func markersWait(peers int) time.Duration {
	return min(5*time.Second+time.Duration(peers)*20*time.Millisecond, nomad.LongestWait)
}

// followMarkers sends the markers whenever one has moved, and after each new connection.
func followMarkers(ctx context.Context, n *config.Network, peers *atomic.Int64, to chan<- markersOrError) {
	var last registry.Markers
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		client.Wait = markersWait(int(peers.Load()))
		markers, index, err := Registry(client, n).AwaitMarkers(ctx, after)
		if err == nil && (after == 0 || !maps.Equal(markers, last)) {
			last = markers
			send(ctx, to, markersOrError{markers: markers})
		}
		return index, restAmong(int(peers.Load())), err
	}
	repeat(ctx, cluster.SettingsOf(n), query, func(err error) { send(ctx, to, markersOrError{err: err}) })
}

// ownWatch follows this node's own variable, since whoever purges or overwrites it moves no marker.
type ownWatch struct {
	// indexes gets each new index of the variable, which is 0 if that is gone.
	indexes chan uint64
	// path is empty while nothing is watched.
	path    string
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// follow ends the present watch, unless it is on that path. An empty path starts no other.
func (w *ownWatch) follow(ctx context.Context, c *cluster.Settings, path string) {
	const rest = time.Second
	if path == w.path {
		return
	}
	w.stop()
	if path == "" {
		return
	}
	w.path = path
	ctx, w.cancel = context.WithCancel(ctx)
	var last uint64
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		v, index, err := client.AwaitVariable(ctx, path, after)
		if err == nil && (after == 0 || v.Index != last) {
			last = v.Index
			send(ctx, w.indexes, last)
		}
		return index, rest, err
	}
	ignore := func(error) {} // followMarkers meets and reports the same faults
	w.running.Go(func() { repeat(ctx, c, query, ignore) })
}

func (w *ownWatch) stop() {
	if w.path == "" {
		return
	}
	w.cancel()
	w.running.Wait()
	w.path = ""
}
