package member

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/internal/nomad/journal"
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
	// rewatch means that the queries under way may never end: their connections may be dead, or they
	// may wait for an index that the servers no longer have.
	rewatch bool
	// resyncAt is when to compare the settings and list every node again.
	resyncAt time.Time
	// recheckAt is when to read the faulty variables again.
	recheckAt time.Time
	retry     nomad.Retry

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

	departures *departures

	agreement
	changing
	holding
	restoring
	calling
	reporting
}

// inputs are what wakes a member.
type inputs struct {
	kernel        *duty.Watcher
	journal       chan journalOrError
	markers       chan journal.Markers
	confirmations chan registry.Confirmations
	own           *ownWatch
	calls         *callSocket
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
	m := &member{Agent: a, config: n, rewatch: true, departures: newDepartures()}
	in := inputs{
		kernel:        kernel,
		journal:       make(chan journalOrError),
		markers:       make(chan journal.Markers),
		confirmations: make(chan registry.Confirmations),
		own:           &ownWatch{indexes: make(chan uint64)},
		calls:         newCallSocket(n.Name),
		policies:      make(chan error),
		due:           time.NewTimer(0),
	}
	var servers, confirmations watches
	defer servers.stop()
	defer confirmations.stop()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer m.disconnect()
	defer in.own.stop()
	defer in.calls.close()

	for ctx.Err() == nil {
		if m.rewatch {
			m.rewatch = false
			confirmations.stop()
			in.own.renew(ctx, m.settings())
			servers.restart(ctx, m.serverWatches(in)...)
		}
		confirmations.runWhile(ctx, len(m.awaited) > 0, func(ctx context.Context) {
			m.followConfirmations(ctx, in.confirmations)
		})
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
		m.shareStanding()
		m.noteIntroduced()
		m.report()
		in.own.follow(ctx, cluster.SettingsOf(n.Network), m.ownPath())
		in.due.Reset(m.nextPause())
	}
	return nil
}

// serverWatches returns the loops that tell the member of changes on the servers.
func (m *member) serverWatches(in inputs) []func(context.Context) {
	network := m.config.Network
	all := []func(context.Context){
		func(ctx context.Context) { m.followJournal(ctx, in.journal) },
		func(ctx context.Context) { m.followMarkers(ctx, in.markers) },
		func(ctx context.Context) { m.departures.confirmClient(ctx, network) },
		func(ctx context.Context) { m.departures.findDeparted(ctx, network) },
	}
	if m.settings().PolicyVariable != "" {
		all = append(all, func(ctx context.Context) { followPolicy(ctx, m.Agent, network, in.policies) })
	}
	return all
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
	case heard := <-in.journal:
		return m.noteJournal(heard), nil
	case markers := <-in.markers:
		if m.directory != nil {
			m.directory.HearMarkers(markers)
		}
		return true, nil
	case m.confirmations = <-in.confirmations:
		return true, nil
	case index := <-in.own.indexes:
		return m.noteOwnIndex(index), nil
	case m.policyErr = <-in.policies:
		m.policyLookedAt = true
		return true, nil
	case id := <-m.departures.clients:
		m.departures.client = &id
		return id != m.self.Client, nil
	case m.departures.toRelease = <-m.departures.departed:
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
	if c.LocalAddrs {
		m.disconnect() // A connection from an address that is gone would hold up the next step.
		m.rewatch = true
	}
	underlayTouched := m.link != nil && c.Links[m.link.index]
	if c.Lost || c.Addrs || underlayTouched {
		m.link = nil
		return true
	}
	return m.self.Lists && m.Activity() != m.workloadActivity
}

func (m *member) noteJournal(heard journalOrError) (stepDue bool) {
	reconnected := m.journalErr != nil
	m.journalErr = heard.err
	if heard.err == nil {
		m.rewatch = m.rewatch || reconnected
		news := m.directory != nil && m.directory.HearJournal(heard.journal)
		return news || reconnected
	}
	// After an outage the journal tells what was missed. After a faulty token it does not.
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
	retry := m.retry.After(cmp.Or(m.stepErr, m.settingsErr))
	due := time.Until(m.nextDue())
	switch {
	case m.stepErr != nil && time.Now().Before(m.settingsAt):
		return min(retry, time.Until(m.settingsAt))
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
	for _, at := range []time.Time{m.settingsAt, m.writeBackAt, m.awaitedUntil} {
		if !at.IsZero() {
			due = append(due, at)
		}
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
		m.noteRewind()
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
		m.verifyRoutingRules()
	}
	bootErr := m.prepareFromLedger(ctx)
	exchangeErr := m.exchange(ctx)
	if exchangeErr != nil {
		m.disconnect() // the token and the certificates may have been renewed
	}
	applyErr := m.apply(ctx)
	if exchangeErr == nil && tablesHave(applyErr) {
		exchangeErr = m.confirm(ctx)
	}
	return cmp.Or(exchangeErr, applyErr, bootErr)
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

// exchange makes a step's requests: it reads the other nodes, writes this one, and answers roll calls.
func (m *member) exchange(ctx context.Context) error {
	requests, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	if err := m.learn(requests); err != nil {
		return err
	}
	releaseErr := m.releaseDeparted(requests)
	holdErr := m.hold(ctx, requests)
	changeErr := m.followChanges(requests)
	if m.subnets == nil {
		return cmp.Or(changeErr, releaseErr, holdErr)
	}
	if holdErr == nil {
		holdErr = m.catchUp(requests)
	}
	if holdErr == nil {
		holdErr = m.trackAwareness(requests)
	}
	requestErr := m.catchUpForRequest(requests)
	writeBackErr := m.writeBack(requests)
	answerErr := m.answerRollCall(requests)
	return cmp.Or(holdErr, requestErr, writeBackErr, answerErr, changeErr, releaseErr)
}

func (m *member) disconnect() {
	if m.client != nil {
		m.client.Close()
		m.client = nil
	}
}
