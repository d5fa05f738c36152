package member

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/cluster"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/nomad"
)

// await repeats a blocking query until ctx ends. The query returns the index to wait for
// next time, and how long to rest before that. failed gets each error.
func await(ctx context.Context, c *config.Cluster, query func(client *nomad.Client, after uint64) (uint64, time.Duration, error), failed func(error)) {
	var retry backoff
	for ctx.Err() == nil {
		client, err := Connect(c, true)
		if err == nil {
			for index, rest := uint64(0), time.Duration(0); err == nil && sleep(ctx, rest); {
				if index, rest, err = query(client, index); err == nil {
					retry.after(nil)
				}
			}
			client.Close()
		}
		if ctx.Err() == nil {
			failed(err)
			sleep(ctx, retry.after(err))
		}
	}
}

// sleep reports whether ctx has lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func send[T any](ctx context.Context, to chan<- T, value T) {
	select {
	case <-ctx.Done():
	case to <- value:
	}
}

// heard is the bells, or why they cannot be heard.
type heard struct {
	bells cluster.Bells
	err   error
}

// listen sends the bells whenever one has rung. It rests the longer the more peers there are,
// so that in a busy cluster all agents together ask no more often than in a small one.
func listen(ctx context.Context, n *config.Network, peers *atomic.Int64, news chan<- heard) {
	const leastRest, restPerPeer = 20 * time.Millisecond, 200 * time.Microsecond
	var last cluster.Bells
	await(ctx, n.Cluster, func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		bells, index, err := Registry(client, n).AwaitBells(ctx, after)
		if err == nil && (after == 0 || !maps.Equal(bells, last)) {
			last = bells
			send(ctx, news, heard{bells: bells})
		}
		return index, leastRest + time.Duration(peers.Load())*restPerPeer, err
	}, func(err error) { send(ctx, news, heard{err: err}) })
}
