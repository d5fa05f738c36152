package follow

import (
	"context"
	"errors"
	"maps"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

const (
	// writePause lets the changes of a burst share a write.
	writePause = 100 * time.Millisecond
	// renewalPeriod is how often a report that holds an instance back is written again, and idleRenewalPeriod any other.
	renewalPeriod     = 20 * time.Second
	idleRenewalPeriod = 12 * time.Hour
)

// publisher is what the exchange remembers of its own writes.
type publisher struct {
	// written is when this process last wrote its report. It is zero at first and after a failure, when the
	// servers may have a version of which the other nodes have not been told.
	written time.Time
	// notBefore holds the next attempt back.
	notBefore time.Time
	retry     nomad.Retry
}

// publishIfDue returns when to call it again, which is zero if only a change needs that.
func (e *exchange) publishIfDue(ctx context.Context) (due time.Time) {
	p := &e.publisher
	self, own := e.known.ownReport()
	if own == nil {
		return time.Time{}
	}
	e.problems.setUnreported(max(0, len(own)-mostReported))
	own = own.bounded()
	ownKey := change{Node: self}.Key()
	stored := e.records[e.Channel().Path(ownKey)].verdicts

	due = p.written.Add(idleRenewalPeriod)
	if own.holdBack() {
		due = p.written.Add(renewalPeriod)
	}
	isCurrent := stored != nil && maps.Equal(stored, own)
	if !isCurrent || due.Before(p.notBefore) {
		due = p.notBefore
	}
	if time.Now().Before(due) {
		return due
	}

	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := e.publish(ctx, self, own)
	p.notBefore = time.Now().Add(max(writePause, p.retry.After(err)))
	if err != nil {
		p.written = time.Time{}
		e.close()
	}
	if !errors.Is(err, nomad.ErrConflict) {
		e.problems.setFault(ofOwnReport, err)
	}
	return p.notBefore
}

// publish writes this node's record, and tells the others.
func (e *exchange) publish(ctx context.Context, self string, own verdicts) error {
	channel := e.Channel()
	c := change{Node: self}
	variable := channel.Path(c.Key())
	before := e.records[variable]
	index, err := nomad.Replace(ctx, channel.Store, variable, record{Groups: groupsOf(own)}, before.index)
	if errors.Is(err, nomad.ErrConflict) {
		return errors.Join(err, e.follower.Reread(ctx, channel.Store, variable))
	} else if err != nil {
		return err
	}
	c.Index = index
	e.follower.NoteWrite(c.withDifference(before, own))
	e.note(variable, version{verdicts: own, index: index, written: time.Now()})
	e.publisher.written = time.Now()
	return e.follower.Announce(ctx, false)
}
