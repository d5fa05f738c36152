package member

import (
	"cmp"
	"context"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
)

// requestTime bounds the requests of one step. What they have achieved by then stays.
const requestTime = 20 * time.Second

// stepUntilStable takes a step, and as many more as those ask for.
func (m *member) stepUntilStable(ctx context.Context) {
	for {
		m.stepAgain = false
		m.faults.step, m.faults.chores = m.step(ctx)
		m.noteRewind()
		if !m.stepAgain {
			return
		}
	}
}

// step does whatever is due. What it learns of the other nodes is applied even if the rest fails.
//
// err is about what a new container depends on: that this node is written, and that the others are read and
// in force. choresErr is about the rest, for which no ADD is refused.
func (m *member) step(ctx context.Context) (err, choresErr error) {
	if m.id == "" {
		id, err := cluster.FilesIn(m.Store).NodeID()
		if err != nil {
			return err, nil
		}
		m.id = id
	}
	if !time.Now().Before(m.verifyAt) {
		m.verifyFiles()
	}
	bootErr := m.prepareFromLedger(ctx)
	exchangeErr, choresErr := m.exchange(ctx)
	if exchangeErr != nil || choresErr != nil {
		defer m.disconnect() // the token and the certificates may have been renewed
	}
	applyErr := m.apply(ctx)
	if exchangeErr == nil && tablesHave(applyErr) {
		choresErr = cmp.Or(choresErr, m.confirm(ctx))
	}
	return cmp.Or(exchangeErr, applyErr, bootErr), choresErr
}

// prepareFromLedger prepares the network before the servers have answered, since they may be down.
func (m *member) prepareFromLedger(ctx context.Context) error {
	if m.directory != nil {
		return nil
	}
	stored, _ := cluster.FilesIn(m.Store).Membership(m.config.Name) // agree reports any fault
	if stored == nil {
		return nil
	}
	return m.prepareNetwork(ctx, *stored)
}

// exchange makes a step's requests: it reads the other nodes, writes this one, and does the chores.
func (m *member) exchange(ctx context.Context) (err, choresErr error) {
	requests, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	if err := m.learn(requests); err != nil {
		return err, nil
	}
	err = m.introduce(ctx, requests)
	return err, m.doChores(requests)
}

// introduce writes this node, reads the others once more, and asks them to confirm any new address.
// requests is the context of those to the servers.
func (m *member) introduce(ctx, requests context.Context) error {
	if err := m.hold(ctx, requests); err != nil {
		return err
	}
	if err := m.catchUp(requests); err != nil {
		return err
	}
	return m.trackAwareness(requests)
}

// doChores does this node's share of the cluster's upkeep, and goes on past errors.
func (m *member) doChores(ctx context.Context) error {
	changeErr := m.followChanges(ctx)
	if m.own.subnets == nil {
		return changeErr
	}
	sparesErr := m.releaseSpares(ctx)
	requestErr := m.catchUpForRequest(ctx)
	writeBackErr := m.writeBack(ctx)
	answerErr := m.answerRollCall(ctx)
	return cmp.Or(sparesErr, requestErr, writeBackErr, answerErr, changeErr)
}
