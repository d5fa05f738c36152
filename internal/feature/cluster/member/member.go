// Package member keeps this node in one cluster network. It claims the node's subnets,
// publishes its addresses and jobs, and hands what the other nodes publish to the reconciler.
// Whatever fails, the host keeps what it has.
package member

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const (
	// requestTime bounds the requests of one step. What they have achieved by then stays.
	requestTime = 20 * time.Second
	// resyncTime is about how often every node is listed, for a change whose bell never rang.
	resyncTime = 10 * time.Minute
)

// member belongs to one goroutine.
type member struct {
	duty.Agent
	config conflist.Configured
	id     string

	client *nomad.Client
	// directory is nil until there are settings to go by.
	directory *registry.Directory
	bells     registry.Markers
	// resyncAt is when to compare the settings and list every node again.
	resyncAt time.Time
	// recheckAt is when to read the faulty variables again.
	recheckAt time.Time

	// link is the node's side of the underlay, or nil if it must be looked at again.
	link *underlay
	// mesh is as the ledger has it. It has no Self.Subnets while the node holds none.
	mesh model.Mesh
	// applied means that the kernel has it too.
	applied bool
	// again means that the node has new subnets, which makes more work due.
	again       bool
	seenSavedAt time.Time

	holding
	reporting
}

// run works until ctx ends.
func run(ctx context.Context, a duty.Agent, n conflist.Configured) error {
	a.Log = a.Log.With("network", n.Name)
	watcher, err := duty.Watch(ctx)
	if err != nil {
		return err
	}
	m := &member{Agent: a, config: n}
	news, policies := make(chan heard), make(chan error)
	var listeners sync.WaitGroup
	defer listeners.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer m.disconnect()
	listeners.Go(func() { listen(ctx, n.Network, &m.peerCount, news) })
	if n.Cluster.PolicyVariable != "" {
		listeners.Go(func() { followPolicy(ctx, a, n.Network, policies) })
	}
	own := &ownWatch{indexes: make(chan uint64)}
	defer own.follow(ctx, n.Cluster, "")
	var retry backoff
	for timer := time.NewTimer(0); ; {
		select {
		case <-ctx.Done():
			return nil
		case err := <-watcher.Failed:
			return err
		case <-watcher.Ready:
			if !m.concerns(watcher.Take()) {
				continue
			}
		case h := <-news:
			if m.listenErr = h.err; h.err != nil {
				// The bells tell what an outage has hidden, but not what a faulty token has.
				if !errors.Is(h.err, nomad.ErrUnreachable) {
					m.resyncAt = time.Time{}
				}
				m.report()
				continue
			}
			m.bells = h.bells
		case index := <-own.indexes:
			if index != 0 && index <= m.index {
				continue
			}
			m.resyncAt = time.Time{}
		case m.policyErr = <-policies:
		case <-timer.C:
		}
		for m.again = true; m.again; {
			m.again = false
			m.stepErr = m.step(ctx)
		}
		if ctx.Err() != nil {
			return nil
		}
		m.report()
		own.follow(ctx, n.Cluster, m.ownPath())
		pause := retry.after(cmp.Or(m.stepErr, m.settingsErr))
		if due := time.Until(m.nextDue()); m.stepErr == nil && (pause == 0 || due < pause) {
			pause = due
		}
		timer.Reset(pause)
	}
}

// ownPath returns that of the node's variable, or "" while it has no subnets.
func (m *member) ownPath() string {
	if m.directory == nil || m.subnets == nil {
		return ""
	}
	return m.directory.NodePath(m.subnets[0])
}

// nextDue returns when a step is needed even if nothing happens.
func (m *member) nextDue() time.Time {
	due := []time.Time{m.resyncAt}
	if m.directory != nil && len(m.directory.Problems()) > 0 {
		due = append(due, m.recheckAt)
	}
	if len(m.unsettled) > 0 {
		due = append(due, m.unsettled[0].readBy)
	}
	return slices.MinFunc(due, time.Time.Compare)
}

// concerns reports whether the kernel's changes may need a step.
func (m *member) concerns(c duty.Changes) bool {
	if c.Lost || c.Addrs || (m.link != nil && c.Links[m.link.index]) {
		m.link = nil
		return true
	}
	return m.config.Cluster.Policy && m.Activity() != m.listedAt
}

// step does whatever is due. What it learns of the other nodes is applied even if the rest fails.
func (m *member) step(ctx context.Context) (err error) {
	if m.id == "" {
		if m.id, err = m.Store.NodeID(); err != nil {
			return err
		}
	}
	var bootErr error
	if m.directory == nil { // the servers may be down
		if stored, _ := m.Store.Membership(m.config.Name); stored != nil && stored.Equal(m.config.Cluster.Cluster) {
			bootErr = m.prepareNetwork(ctx, *stored)
		}
	}
	requests, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	if err = m.learn(requests); err == nil {
		if err = m.hold(ctx, requests); m.subnets != nil {
			err = cmp.Or(err, m.directory.Answer(requests, m.bells, m.subnets[0]))
		}
	}
	if err != nil { // the token and the certificates may have been renewed
		m.disconnect()
	}
	return cmp.Or(err, m.apply(ctx), bootErr)
}

// learn brings the directory up to date.
func (m *member) learn(ctx context.Context) (err error) {
	if m.client == nil {
		if m.client, err = connect(m.config.Cluster); err != nil {
			m.client = nil
			return err
		}
	}
	if m.directory != nil {
		m.directory.Store = m.client
		if stored, _ := m.Store.Membership(m.config.Name); stored == nil && m.mesh.Self.Subnets != nil {
			m.directory, m.mesh = nil, model.Mesh{} // someone has deleted the files
		}
	}
	if m.directory == nil || m.settingsErr != nil || !time.Now().Before(m.resyncAt) {
		if err := m.agree(ctx); err != nil {
			return err
		}
	}
	if time.Now().Before(m.resyncAt) {
		if err := m.directory.Follow(ctx, m.bells); err != nil || time.Now().Before(m.recheckAt) {
			return err
		}
		m.recheckAt = time.Now().Add(50 * restAmong(len(m.mesh.Peers)))
		return m.directory.Recheck(ctx)
	}
	if err := m.directory.Refresh(ctx); err != nil {
		return err
	}
	m.bells, m.resyncAt = nil, time.Now().Add(resyncTime/2+rand.N(resyncTime)) //nolint:gosec // this only spreads load
	return nil
}

// agree opens the directory. A node whose configuration differs from the cluster's cannot
// join. One that has joined before goes on with the settings that it had then.
func (m *member) agree(ctx context.Context) error {
	stored, err := storedMesh(m.Store, m.config.Name)
	warn(m.Log, "what is stored of the cluster is read again from the servers", err)
	registry := Registry(m.client, m.config.Network)
	if m.overlapErr = checkOverlaps(m.Store, m.config.Network); m.overlapErr != nil && (stored == nil || !stored.Equal(registry.Cluster)) {
		m.settingsErr, m.overlapErr = m.overlapErr, nil
	} else if err := registry.Agree(ctx); err == nil || isProblem(err) {
		m.settingsErr = err
	} else {
		return err
	}
	if m.settingsErr != nil {
		if stored == nil {
			return m.settingsErr
		}
		registry.Cluster = stored.Cluster
	}
	if m.directory == nil || !m.directory.Equal(registry.Cluster) {
		m.directory, m.resyncAt, m.applied, m.holding = openDirectory(m.Store, registry, stored), time.Time{}, false, holding{}
		if stored != nil {
			m.mesh, m.subnets = *stored, stored.Self.Subnets
		}
	}
	return nil
}

func (m *member) disconnect() {
	if m.client != nil {
		m.client.Close()
		m.client = nil
	}
}

// backoff spaces the attempts after a failure.
type backoff struct{ failures int }

// after returns the pause after an attempt, which is 0 for a success.
func (b *backoff) after(err error) time.Duration {
	if err == nil {
		b.failures = 0
		return 0
	}
	longest := 15 * time.Second // the operator has to act
	if errors.Is(err, nomad.ErrUnreachable) {
		longest = 4 * time.Second
	}
	pause := min(100*time.Millisecond<<min(b.failures, 10), longest)
	b.failures++
	return pause/2 + rand.N(pause/2) //nolint:gosec // this only spreads load
}
