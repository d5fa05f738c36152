package member

import (
	"context"
	"math/rand/v2"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

const (
	// resyncTime is about how often every node is listed, to find a change whose marker never moved.
	resyncTime = 10 * time.Minute
	// recheckRests is the time between two reads of the faulty variables, in multiples of restAmong.
	recheckRests = 50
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
	}
	if m.directory == nil || m.settingsErr != nil || m.resyncDue() {
		if err := m.agree(ctx); err != nil {
			return err
		}
	}
	if m.resyncDue() {
		return m.resync(ctx)
	}
	return m.readChanges(ctx)
}

// resync lists every node.
func (m *member) resync(ctx context.Context) error {
	if err := m.directory.Refresh(ctx); err != nil {
		return err
	}
	m.markers = nil
	m.resyncAt = time.Now().Add(resyncTime/2 + rand.N(resyncTime)) //nolint:gosec // this only spreads load
	return nil
}

// readChanges reads the nodes whose markers have moved, and now and then the faulty variables.
func (m *member) readChanges(ctx context.Context) error {
	if err := m.directory.Follow(ctx, m.markers); err != nil {
		return err
	}
	if time.Now().Before(m.recheckAt) {
		return nil
	}
	m.recheckAt = time.Now().Add(recheckRests * restAmong(len(m.mesh.Peers)))
	return m.directory.Recheck(ctx)
}

// agree opens the directory. A node whose configuration differs from the cluster's cannot
// join. One that has joined before goes on with the settings that it had then.
func (m *member) agree(ctx context.Context) error {
	stored, err := storedMesh(m.Store, m.config.Name)
	warn(m.Log, "what is stored of the cluster is read again from the servers", err)
	variables := Registry(m.client, m.config.Network)
	if err := m.judgeSettings(ctx, variables, stored); err != nil {
		return err
	}
	if m.settingsErr != nil {
		if stored == nil {
			return m.settingsErr
		}
		variables.Cluster = stored.Cluster
	}
	if m.directory != nil && m.directory.Equal(variables.Cluster) {
		return nil
	}

	m.directory = openDirectory(m.Store, variables, stored)
	m.applied = false
	m.holding = holding{}
	m.resyncSoon()
	if stored != nil {
		m.mesh = *stored
		m.subnets = stored.Self.Subnets
	}
	return nil
}

// judgeSettings sets settingsErr to why the configuration cannot be in force, or to nil. It
// fails if it cannot tell. stored may be nil.
func (m *member) judgeSettings(ctx context.Context, variables registry.Registry, stored *topology.Mesh) error {
	// An overlap keeps new settings out of force. With settings that are in force already, it is only reported.
	m.overlapErr = checkOverlaps(m.Store, m.config.Network)
	inForce := stored != nil && stored.Equal(variables.Cluster)
	if m.overlapErr != nil && !inForce {
		m.settingsErr = m.overlapErr
		m.overlapErr = nil
		return nil
	}
	err := variables.Agree(ctx)
	if err != nil && !isProblem(err) {
		return err
	}
	m.settingsErr = err
	return nil
}
