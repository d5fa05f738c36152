package member

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"nomad-bridge-cni/internal/nomad/journal"
)

const (
	// resyncTime is about how often every node is listed, to find a change that was never announced.
	resyncTime = 10 * time.Minute
	// recheckRests is the time between two reads of the faulty variables, in multiples of journal.RestAmong.
	recheckRests = 80
)

// resyncSoon has the next step compare the settings and list every node.
func (m *member) resyncSoon() { m.resyncAt = time.Time{} }

func (m *member) resyncDue() bool { return !time.Now().Before(m.resyncAt) }

// learn brings the directory up to date.
func (m *member) learn(ctx context.Context) error {
	if m.client == nil {
		client, err := connect(m.settings())
		if err != nil {
			return err
		}
		m.client = client
	}
	if m.directory != nil {
		m.directory.Store = m.client
		m.directory.AnyServer = m.client.AnyServer()
	}
	if m.settingsDue() {
		if err := m.agree(ctx); err != nil {
			return err
		}
	}
	if m.resyncDue() {
		return m.resync(ctx)
	}
	return m.readChanges(ctx)
}

// resync lists every node. Only one that resyncSoon has asked for needs the leader.
func (m *member) resync(ctx context.Context) (err error) {
	if m.resyncAt.IsZero() {
		err = m.directory.Refresh(ctx)
		m.askAgainIfLost()
	} else {
		err = cmp.Or(m.directory.Follow(ctx), m.directory.Relist(ctx))
	}
	if err != nil {
		return err
	}
	m.resyncAt = time.Now().Add(resyncTime/2 + rand.N(resyncTime)) //nolint:gosec // this only spreads load
	return nil
}

// readChanges takes in the changes that have been announced, and now and then the faulty variables.
func (m *member) readChanges(ctx context.Context) error {
	if err := m.directory.Follow(ctx); err != nil {
		return err
	}
	if time.Now().Before(m.recheckAt) {
		return nil
	}
	m.recheckAt = time.Now().Add(recheckRests * journal.RestAmong(len(m.mesh.Peers)))
	return m.directory.Recheck(ctx)
}
