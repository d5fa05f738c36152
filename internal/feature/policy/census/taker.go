package census

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// patience is how long Nomad has for an answer.
const patience = 5 * time.Second

// taker takes censuses. It is safe for concurrent use.
type taker struct {
	// flags and environment are ways to Nomad, or nil. They are set before the first census.
	flags, environment *nomad.Config
	// latest is nil before the first census, and while the host has no policy.
	latest atomic.Pointer[policy.Census]

	mu sync.Mutex
	// known has Nomad's answers by ID. An allocation keeps its job and its networks for life.
	known map[string]model.Placement
}

func newTaker() *taker { return &taker{known: map[string]model.Placement{}} }

// Census implements policy.CensusTaker. The agent's duty keeps the census fresh, so a scrape need not wait for Nomad.
func (t *taker) Census(ctx context.Context, h *reconcile.Host) policy.Census {
	if latest := t.latest.Load(); latest != nil {
		return *latest
	}
	return t.take(ctx, h, findAllocDirs(h.Where))
}

// take asks about the allocations that are new, and about those that get round a policy, which may
// have ended since.
func (t *taker) take(ctx context.Context, h *reconcile.Host, dirs allocDirs) policy.Census {
	t.mu.Lock()
	defer t.mu.Unlock()
	ids, err := dirs.ids()
	if err == nil {
		maps.DeleteFunc(t.known, func(id string, _ model.Placement) bool { return !slices.Contains(ids, id) })
		err = t.learn(ctx, h, t.due(h, ids))
	}
	census := t.census(err)
	t.latest.Store(&census)
	return census
}

// takeWith is take, with a sample of what some jobs run on other nodes. Each name is NAMESPACE/JOB,
// with or without /GROUP.
func (t *taker) takeWith(ctx context.Context, h *reconcile.Host, names []string) policy.Census {
	local := t.take(ctx, h, findAllocDirs(h.Where))
	t.mu.Lock()
	defer t.mu.Unlock()
	var failure error
	for _, name := range names {
		namespace, rest, _ := strings.Cut(name, "/")
		start, _, _ := strings.Cut(rest, "/") // A job's ID may have a slash of its own, so only this much is sure to be in it.
		err := t.tryWays(h, func(client *nomad.Client, _ nomad.Config) error {
			ctx, cancel := context.WithTimeout(ctx, patience)
			defer cancel()
			ids, err := client.SampleAllocations(ctx, namespace, start)
			_, readErr := t.readAll(ctx, client, ids)
			return cmp.Or(err, readErr)
		})
		failure = cmp.Or(failure, err)
	}
	census := t.census(failure)
	census.Failure = cmp.Or(local.Failure, census.Failure)
	return census
}

// census returns what is known. failure may be nil.
func (t *taker) census(failure error) policy.Census {
	census := policy.Census{Allocations: t.running()}
	if failure != nil {
		census.Failure = cnierr.Message(failure)
	}
	return census
}

// due returns those of the IDs to ask about.
func (t *taker) due(h *reconcile.Host, ids []string) []string {
	part, _ := policy.FilesIn(h.Store).Read() // Whoever judges the census meets the same errors, and reports them.
	bypasses, _ := part.Bypasses(t.running())
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool {
		_, known := t.known[id]
		return known && !slices.ContainsFunc(bypasses, func(b policy.Bypass) bool { return b.Job.Alloc == id })
	})
}

func (t *taker) running() []model.Placement {
	running := []model.Placement{}
	for _, id := range slices.Sorted(maps.Keys(t.known)) {
		if !t.known[id].Stopped {
			running = append(running, t.known[id])
		}
	}
	return running
}

// learn reads allocations of this node. What one way to Nomad does not show is left for the next.
func (t *taker) learn(ctx context.Context, h *reconcile.Host, ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	return t.tryWays(h, func(client *nomad.Client, way nomad.Config) error {
		left, err := t.readAll(ctx, client, ids)
		// A client soon removes what the servers have forgotten, so these servers are probably not its own.
		if err == nil && len(t.known) == 0 {
			return fmt.Errorf("the Nomad at %s knows none of this node's allocations; check %s", way.Address, way.Names.Address)
		}
		ids = left
		return err
	})
}

// tryWays calls ask for each way to Nomad, until it succeeds. If it never does, the first error is returned.
func (t *taker) tryWays(h *reconcile.Host, ask func(*nomad.Client, nomad.Config) error) (failure error) {
	for _, way := range waysToNomad(h, t.flags, t.environment) {
		client, err := connect(way)
		if err == nil {
			err = ask(client, way)
			client.Close()
		}
		if err == nil {
			return nil
		}
		failure = cmp.Or(failure, err)
	}
	return failure
}

// readAll goes on past allocations that the token may not read. Beside an error it returns the IDs that are left.
func (t *taker) readAll(ctx context.Context, client *nomad.Client, ids []string) (left []string, failure error) {
	for i, id := range ids {
		err := t.read(ctx, client, id)
		if err == nil {
			continue
		}
		if !errors.Is(err, nomad.ErrHidden) {
			return append(left, ids[i:]...), err
		}
		left = append(left, id)
		failure = cmp.Or(failure, err)
	}
	return left, failure
}

// read leaves an earlier answer as it is if it fails.
func (t *taker) read(ctx context.Context, client *nomad.Client, id string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	placement, err := client.Placement(ctx, id)
	switch {
	case err != nil:
		return err
	case placement == nil:
		delete(t.known, id)
	default:
		t.known[id] = *placement
	}
	return nil
}
