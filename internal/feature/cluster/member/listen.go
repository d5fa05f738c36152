package member

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// await repeats a blocking query until ctx ends. The query returns the index to wait for
// next time, and how long to rest before that. failed gets each error.
func await(ctx context.Context, c *config.Cluster, query func(client *nomad.Client, after uint64) (uint64, time.Duration, error), failed func(error)) {
	var retry backoff
	for ctx.Err() == nil {
		client, err := connect(c)
		if err == nil {
			for index, rest := uint64(0), time.Duration(0); err == nil && pace.Sleep(ctx, rest); {
				if index, rest, err = query(client, index); err == nil {
					retry.after(nil)
				}
			}
			client.Close()
		}
		if ctx.Err() == nil {
			failed(err)
			pace.Sleep(ctx, retry.after(err))
		}
	}
}

func send[T any](ctx context.Context, to chan<- T, value T) {
	select {
	case <-ctx.Done():
	case to <- value:
	}
}

// heard is the bells, or why they cannot be heard.
type heard struct {
	bells registry.Markers
	err   error
}

// restAmong returns the pause between two looks at the bells. It grows with the peers, so that
// in a busy cluster all agents together ask no more often than in a small one.
func restAmong(peers int) time.Duration {
	return 20*time.Millisecond + time.Duration(peers)*200*time.Microsecond
}

// listen sends the bells whenever one has rung.
func listen(ctx context.Context, n *config.Network, peers *atomic.Int64, news chan<- heard) {
	var last registry.Markers
	await(ctx, n.Cluster, func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		bells, index, err := Registry(client, n).AwaitMarkers(ctx, after)
		if err == nil && (after == 0 || !maps.Equal(bells, last)) {
			last = bells
			send(ctx, news, heard{bells: bells})
		}
		return index, restAmong(int(peers.Load())), err
	}, func(err error) { send(ctx, news, heard{err: err}) })
}

// ownWatch follows this node's own variable, since whoever purges or overwrites it rings no bell.
type ownWatch struct {
	// indexes gets each new index of the variable, which is 0 if that is gone.
	indexes chan uint64
	path    string
	stop    context.CancelFunc
	running sync.WaitGroup
}

// follow ends the present watch, unless it is on that path. An empty path starts no other.
func (w *ownWatch) follow(ctx context.Context, c *config.Cluster, path string) {
	const rest = time.Second
	if path == w.path {
		return
	}
	if w.path != "" {
		w.stop()
		w.running.Wait()
	}
	if w.path = path; path == "" {
		return
	}
	ctx, w.stop = context.WithCancel(ctx)
	w.running.Go(func() {
		var last uint64
		await(ctx, c, func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
			v, index, err := client.AwaitVariable(ctx, path, after)
			if err == nil && (after == 0 || v.Index != last) {
				last = v.Index
				send(ctx, w.indexes, last)
			}
			return index, rest, err
		}, func(error) {}) // listen meets the same faults
	})
}
