package member

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// requestTime bounds the requests of one step. What they have achieved by then stays.
const requestTime = 20 * time.Second

// member is this node in one cluster network. It belongs to one goroutine.
type member struct {
	duty.Agent
	config conflist.Configured
	// id is this node's.
	id string

	client *nomad.Client
	// directory is nil until there are settings to go by.
	directory *registry.Directory
	// markers are the latest that the servers have sent.
	markers registry.Markers
	// resyncAt is when to compare the settings and list every node again.
	resyncAt time.Time
	// recheckAt is when to read the faulty variables again.
	recheckAt time.Time
	retry     backoff

	// link is the node's side of the underlay, or nil if it must be looked at again.
	link *underlay
	// mesh is as the ledger has it. It has no Self.Subnets while the node holds none.
	mesh topology.Mesh
	// applied means that the kernel has the mesh too.
	applied bool
	// stepAgain means that this step has stored something that changes what the node must write.
	stepAgain   bool
	seenSavedAt time.Time
	// verifyAt is when to read the ledger's files again.
	verifyAt time.Time
	// policyLookedAt means that the policy's variable has been read, or has failed to be.
	policyLookedAt bool

	holding
	calling
	reporting
}

// inputs are what wakes a member.
type inputs struct {
	kernel  *duty.Watcher
	markers chan markersOrError
	own     *ownWatch
	calls   *callSocket
	// policies gets the outcome of each look at the policy's variable.
	policies chan error
	due      *time.Timer
}

// run keeps the node in a network until ctx ends. It fails only if it cannot hear the kernel.
func run(ctx context.Context, a duty.Agent, n conflist.Configured) error {
	a.Log = a.Log.With("network", n.Name)
	kernel, err := duty.Watch(ctx)
	if err != nil {
		return err
	}
	m := &member{Agent: a, config: n}
	in := inputs{
		kernel:   kernel,
		markers:  make(chan markersOrError),
		own:      &ownWatch{indexes: make(chan uint64)},
		calls:    newCallSocket(n.Name),
		policies: make(chan error),
		due:      time.NewTimer(0),
	}
	var listeners sync.WaitGroup
	defer listeners.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer m.disconnect()
	defer in.own.stop()
	defer in.calls.close()
	listeners.Go(func() { followMarkers(ctx, n.Network, &m.peerCount, in.markers) })
	if cluster.SettingsOf(n.Network).PolicyVariable != "" {
		listeners.Go(func() { followPolicy(ctx, a, n.Network, in.policies) })
	}

	for ctx.Err() == nil {
		m.socketErr = in.calls.ensure(ctx)
		stepDue, err := m.await(ctx, in)
		if err != nil {
			return err
		}
		if !stepDue {
			continue
		}
		m.stepUntilStable(ctx)
		if ctx.Err() != nil {
			break
		}
		m.answerCalls()
		m.noteIntroduced()
		m.report()
		in.own.follow(ctx, cluster.SettingsOf(n.Network), m.ownPath())
		in.due.Reset(m.nextPause())
	}
	return nil
}

// await takes one input, and reports whether it calls for a step.
func (m *member) await(ctx context.Context, in inputs) (stepDue bool, err error) {
	select {
	case <-ctx.Done():
		return false, nil
	case err := <-in.kernel.Failed:
		return false, err
	case <-in.kernel.Ready:
		return m.noteKernelChanges(in.kernel.Take()), nil
	case heard := <-in.markers:
		return m.noteMarkers(heard), nil
	case index := <-in.own.indexes:
		return m.noteOwnIndex(index), nil
	case m.policyErr = <-in.policies:
		m.policyLookedAt = true
		return true, nil
	case c := <-in.calls.began:
		m.noteCall(c)
		m.takeMoreCalls(in.calls)
		return true, nil
	case c := <-in.calls.ended:
		m.noteCallEnded(c)
		m.takeMoreCalls(in.calls)
		return true, nil
	case <-in.due.C:
		return true, nil
	}
}

// noteKernelChanges reports whether the underlay may have changed, or the containers to publish.
func (m *member) noteKernelChanges(c duty.Changes) (stepDue bool) {
	underlayTouched := m.link != nil && c.Links[m.link.index]
	if c.Lost || c.Addrs || underlayTouched {
		m.link = nil
		return true
	}
	return m.self.Lists && m.Activity() != m.workloadActivity
}

func (m *member) noteMarkers(heard markersOrError) (stepDue bool) {
	m.markersErr = heard.err
	if heard.err == nil {
		m.markers = heard.markers
		return true
	}
	// After an outage the markers tell what was missed. After a faulty token they do not.
	if !errors.Is(heard.err, nomad.ErrUnreachable) {
		m.resyncSoon()
	}
	m.report()
	return false
}

// noteOwnIndex reports whether someone else has written this node's variable, or has purged it.
func (m *member) noteOwnIndex(index uint64) (stepDue bool) {
	ownWrite := index != 0 && index <= m.index
	if ownWrite {
		return false
	}
	m.resyncSoon()
	return true
}

// ownPath returns the path of the node's variable, or "" while it has no subnets.
func (m *member) ownPath() string {
	if m.directory == nil || m.subnets == nil {
		return ""
	}
	return m.directory.NodePath(m.subnets[0])
}

// nextPause returns the time from a step to the next, should no input come.
func (m *member) nextPause() time.Duration {
	retry := m.retry.after(cmp.Or(m.stepErr, m.settingsErr))
	due := time.Until(m.nextDue())
	switch {
	case m.stepErr != nil: // what was due is still due, and would make the member spin
		return retry
	case m.settingsErr != nil:
		return min(retry, due)
	}
	return due
}

// nextDue returns when a step is needed even if nothing happens.
func (m *member) nextDue() time.Time {
	due := []time.Time{m.resyncAt, m.verifyAt}
	if m.directory != nil && len(m.directory.Problems()) > 0 {
		due = append(due, m.recheckAt)
	}
	for _, c := range m.waitingCalls() {
		due = append(due, c.at.Add(peersWait))
	}
	return slices.MinFunc(due, time.Time.Compare)
}

// stepUntilStable takes a step, and as many more as those ask for.
func (m *member) stepUntilStable(ctx context.Context) {
	for {
		m.stepAgain = false
		m.stepErr = m.step(ctx)
		if !m.stepAgain {
			return
		}
	}
}

// step does whatever is due. What it learns of the other nodes is applied even if the rest fails.
func (m *member) step(ctx context.Context) error {
	if m.id == "" {
		id, err := cluster.FilesIn(m.Store).NodeID()
		if err != nil {
			return err
		}
		m.id = id
	}
	if !time.Now().Before(m.verifyAt) {
		m.verifyFiles()
	}
	bootErr := m.prepareFromLedger(ctx)
	exchangeErr := m.exchange(ctx)
	if exchangeErr != nil {
		m.disconnect() // the token and the certificates may have been renewed
	}
	applyErr := m.apply(ctx)
	return cmp.Or(exchangeErr, applyErr, bootErr)
}

// prepareFromLedger prepares the network before the servers have answered, since they may be down.
func (m *member) prepareFromLedger(ctx context.Context) error {
	if m.directory != nil {
		return nil
	}
	stored, _ := cluster.FilesIn(m.Store).Membership(m.config.Name) // agree reports any fault
	if stored == nil || !stored.Equal(m.settings().Cluster) {
		return nil
	}
	return m.prepareNetwork(ctx, *stored)
}

// exchange makes a step's requests: it reads the other nodes, writes this one, and answers roll calls.
func (m *member) exchange(ctx context.Context) error {
	requests, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	if err := m.learn(requests); err != nil {
		return err
	}
	holdErr := m.hold(ctx, requests)
	if m.subnets == nil {
		return holdErr
	}
	if holdErr == nil {
		holdErr = m.catchUp(requests)
	}
	answerErr := m.directory.Answer(requests, m.markers, m.subnets[0])
	return cmp.Or(holdErr, answerErr)
}

func (m *member) disconnect() {
	if m.client != nil {
		m.client.Close()
		m.client = nil
	}
}
