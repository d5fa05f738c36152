package follow

import (
	"context"
	"path"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

const (
	// A node's silence is counted in steps. After doubtfulSteps its renewal is overdue, and each further step
	// counts only if the leader confirms it. So an outage, in which nobody can write, silences nobody.
	silenceStep   = 10 * time.Second
	doubtfulSteps = 3
	silentSteps   = 6

	// tidyPeriod is about how often the records are listed, which finds those that have been deleted.
	tidyPeriod = 30 * time.Minute
	// abandonedAfter is the age at which the record of a node with no instance is deleted.
	abandonedAfter = 4 * idleRenewalPeriod
)

// silence counts for how long the nodes that hold an instance back have published nothing.
type silence struct {
	steps map[string]int
	next  time.Time
}

// forget starts the count again.
func (s *silence) forget() { clear(s.steps) }

// advance counts a step for these nodes, and reports whether any is overdue.
func (s *silence) advance(awaited []string) (overdue bool) {
	steps := map[string]int{}
	for _, node := range awaited {
		steps[node] = s.steps[node] + 1
		overdue = overdue || steps[node] > doubtfulSteps
	}
	s.steps = steps
	return overdue
}

// noticeSilence stops waiting for agents that have stopped.
func (e *exchange) noticeSilence(ctx context.Context) error {
	s := &e.silence
	if time.Now().Before(s.next) {
		return nil
	}
	s.next = time.Now().Add(silenceStep)
	overdue := s.advance(e.known.awaited())
	if !overdue {
		return nil
	}
	if err := e.follower.CatchUp(ctx); err != nil {
		return err
	}
	for node, steps := range s.steps {
		if steps > silentSteps {
			e.log.Warn("a node's agent has stopped reporting on its checks, so its instances all get traffic", "node", node)
			e.known.setSilent(node)
		}
	}
	return nil
}

// tidyIfDue deletes the records of nodes that have gone, which would pile up where clients come and go.
func (e *exchange) tidyIfDue(ctx context.Context) error {
	if time.Now().Before(e.nextTidy) {
		return nil
	}
	e.nextTidy = time.Now().Add(about(tidyPeriod))
	if err := e.follower.Relist(ctx); err != nil {
		return err
	}
	for variable, v := range e.records {
		if time.Since(v.written) < abandonedAfter || !e.known.isIdle(path.Base(variable)) {
			continue
		}
		err := e.client.Delete(ctx, variable, v.index)
		if nomad.Refused(err) {
			e.log.Warn("cannot delete the report of a node that has gone", "error", err)
			return nil
		} else if err != nil {
			return err
		}
		e.note(variable, version{})
	}
	return nil
}
