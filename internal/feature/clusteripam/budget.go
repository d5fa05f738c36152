package clusteripam

import (
	"context"
	"errors"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

// Nomad makes one CNI call at a time on a node, tries a failed ADD three times, and
// each try may bring several DELs. So only the first call of an outage waits in full.
const (
	// outageMemory is how long calls stay brief. Brief calls do not extend it, or a
	// cluster that is merely slow would never be given enough time again.
	outageMemory = 20 * time.Second
	briefAddTime = 1500 * time.Millisecond
	// delTime is within the two seconds that a DEL is sure to get in a rollback.
	delTime      = 1500 * time.Millisecond
	briefDelTime = 250 * time.Millisecond
)

// thirdOf returns a context for work that must leave most of a call's time to the call itself.
func thirdOf(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline, _ := ctx.Deadline()
	return context.WithTimeout(ctx, time.Until(deadline)/3)
}

// within runs f with the full time, or with the brief one during an outage.
func (n *Network) within(full, brief time.Duration, f func(context.Context) error) error {
	journal := n.Config.Journal
	outage := journal.OutageWithin(outageMemory)
	if outage {
		full = min(full, brief)
	}
	ctx, cancel := context.WithTimeout(context.Background(), full)
	defer cancel()
	err := f(ctx)
	failed := errors.Is(err, nomad.ErrUnreachable)
	switch {
	case failed && !outage:
		journal.NoteOutage()
	case !failed && n.Nomad.Answered():
		journal.EndOutage()
	}
	return err
}
