package follow

import (
	"context"
	"log/slog"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

const (
	// rereadPeriod is about how often the agent reads every service again, since Nomad's collector removes
	// registrations without an event.
	rereadPeriod = 2 * time.Hour
	// leastSession keeps servers that end each stream at once from being asked without pause.
	leastSession = 250 * time.Millisecond
)

// registry follows Nomad's registry of services, in one session after another.
type registry struct {
	connect  nomad.Connect
	known    *instances
	problems *problems
	log      *slog.Logger
	retry    nomad.Retry

	// inStep has, for each namespace, the registry's index up to which the last session has taken everything in.
	inStep map[string]uint64
	// reread is when inStep stops counting.
	reread time.Time
}

func (r *registry) run(ctx context.Context) {
	r.retry.Eager = true // A token may be given its rights at any moment, and until then nothing is followed.
	pace.Runner{}.Run(ctx, func(bool) pace.Next {
		earliest := time.Now().Add(leastSession)
		started, err := r.runSession(ctx)
		if ctx.Err() != nil {
			return pace.Next{}
		}
		r.log.Debug("opens the streams of services anew", "reason", err)
		if !started {
			r.problems.setFault(ofRegistry, err)
			earliest = time.Now().Add(r.retry.After(err))
		}
		return pace.Next{NotBefore: earliest, Due: earliest}
	})
}

// runSession returns why the session has ended. started means that it had read every service by then.
func (r *registry) runSession(ctx context.Context) (started bool, err error) {
	client, err := r.connect()
	if err != nil {
		return false, err
	}
	defer client.Close()
	if time.Now().After(r.reread) {
		r.inStep = nil
		r.reread = time.Now().Add(about(rereadPeriod))
	}

	s := &session{client: client, batches: make(chan batch), reads: make(chan read), reached: map[string]uint64{}}
	ctx, s.end = context.WithCancelCause(ctx)
	defer s.workers.Wait()
	defer s.end(nil)
	if err := s.open(ctx, r.inStep); err != nil {
		return false, err
	}
	r.inStep = nil
	start := time.Now()
	m, toRead := newMerger(r.known, s.lists)
	s.startReaders(ctx, toRead)
	for ctx.Err() == nil && !m.isComplete() {
		s.takeNext(ctx, m)
	}
	if !m.isComplete() {
		return false, context.Cause(ctx)
	}

	r.log.Info("follows Nomad's services", "namespaces", len(s.lists), "read", len(toRead), "took", time.Since(start).Round(time.Millisecond))
	r.retry.After(nil)
	r.problems.setFault(ofRegistry, nil)
	r.problems.setHidden(s.refused, s.refusesAll)
	s.startWatch(ctx, r.reread)
	for ctx.Err() == nil {
		s.takeNext(ctx, m)
	}
	r.inStep = s.inStep()
	return true, context.Cause(ctx)
}
