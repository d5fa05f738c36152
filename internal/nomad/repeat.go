package nomad

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
)

// Retry spaces the attempts after a failure, at random, so that the nodes do not all retry at once.
type Retry struct {
	// Eager keeps the pauses short whatever the fault is.
	Eager    bool
	failures int
}

// After returns the pause after an attempt, which is 0 for a success.
func (r *Retry) After(err error) time.Duration {
	if err == nil {
		r.failures = 0
		return 0
	}
	// Most faults last until the operator acts, but an outage may end at any moment.
	pauses := pace.Backoff{First: 100 * time.Millisecond, Longest: 15 * time.Second}
	if r.Eager || errors.Is(err, ErrUnreachable) {
		pauses.Longest = 2 * time.Second
	}
	pause := pauses.Pause(r.failures)
	r.failures++
	return pause/2 + rand.N(pause/2) //nolint:gosec // this only spreads load
}

// Connect returns a new client, with the token and the certificates as their files have them now.
type Connect func() (*Client, error)

// BlockingQuery waits until the servers' index has passed after, or not at all for 0. It returns
// the index to wait for next time, and how long to rest before that.
type BlockingQuery func(client *Client, after uint64) (index uint64, rest time.Duration, err error)

// Repeat runs a query until ctx ends. After an error, which failed gets, it connects anew.
func Repeat(ctx context.Context, connect Connect, retry Retry, query BlockingQuery, failed func(error)) {
	for ctx.Err() == nil {
		err := repeatUntilError(ctx, connect, &retry, query)
		if ctx.Err() != nil {
			return
		}
		failed(err)
		pace.Sleep(ctx, retry.After(err))
	}
}

func repeatUntilError(ctx context.Context, connect Connect, retry *Retry, query BlockingQuery) error {
	client, err := connect()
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
