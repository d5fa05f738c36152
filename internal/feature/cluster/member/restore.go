package member

import (
	"context"
	"math"
	"time"
)

// The servers lose records when a snapshot is restored, or when they are rebuilt. A member then writes
// its own again at once, in hold.go. This file has what it does for the other nodes.

const (
	// writeBackPause comes before each round of writing back. By the first, running agents have written
	// their own records.
	writeBackPause = 1500 * time.Millisecond
	// firstReach is for how many nodes a member stands in during the first round. Each further round has four times as many.
	firstReach = 4
)

// writeBackRound is a plan to write back the records of some nodes.
type writeBackRound struct {
	// at is zero while the servers have lost nothing.
	at time.Time
	// reach is the number of nodes.
	reach int
}

// noteRewind has the settings compared, and the queries asked anew, if the servers have gone back in time.
func (m *member) noteRewind() {
	if m.directory == nil || !m.directory.Rewound() {
		return
	}
	m.Log.Warn("the servers have lost changes, as after a restore, so this node writes back what it knows")
	m.resyncSoon()
	m.rewatch = true
	m.own.witnessed = false
	m.stepAgain = true
}

// writeBack runs a round if one is due.
func (m *member) writeBack(ctx context.Context) error {
	switch {
	case !m.directory.ServersLackAny():
		m.nextWriteBack = writeBackRound{}
	case m.nextWriteBack.at.IsZero():
		m.nextWriteBack = writeBackRound{at: time.Now().Add(writeBackPause), reach: firstReach}
	case !time.Now().Before(m.nextWriteBack.at):
		err := m.directory.WriteBack(ctx, m.own.subnets[0], m.nextWriteBack.reach)
		m.nextWriteBack = writeBackRound{at: time.Now().Add(writeBackPause), reach: min(4*m.nextWriteBack.reach, math.MaxInt32/4)}
		return err
	}
	return nil
}

// answerRollCall answers a call for this node. The caller may be about to claim a subnet, so the
// servers first get back every claim that the member knows of.
func (m *member) answerRollCall(ctx context.Context) error {
	called, err := m.directory.Called(ctx, m.own.subnets[0])
	if err != nil || !called {
		return err
	}
	if err := m.directory.CatchUp(ctx); err != nil {
		return err
	}
	if err := m.directory.WriteBack(ctx, m.own.subnets[0], math.MaxInt); err != nil {
		return err
	}
	return m.directory.Answer(ctx, m.own.subnets[0])
}

// awaitWitness comes before the first claim of a node.
func (m *member) awaitWitness(ctx context.Context) error {
	hasClaim := m.own.subnets != nil || m.directory.Of(m.id) != nil
	if hasClaim || m.own.witnessed {
		return nil
	}
	err := m.directory.AwaitWitness(ctx)
	m.own.witnessed = err == nil
	return err
}
