package member

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/internal/nomad/journal"
)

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
		confirmations.runWhile(ctx, len(m.asking.awaited) > 0, func(ctx context.Context) {
			m.followConfirmations(ctx, in.confirmations)
		})
		m.faults.socket = in.calls.ensure(ctx)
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
		in.own.follow(ctx, m.settings(), m.ownPath())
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
		func(ctx context.Context) { m.departures.releaseDeparted(ctx, network, m.Log) },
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
	case m.asking.confirmations = <-in.confirmations:
		return true, nil
	case index := <-in.own.indexes:
		return m.noteOwnIndex(index), nil
	case m.faults.policy = <-in.policies:
		m.policyLookedAt = true
		return true, nil
	case id := <-m.departures.clients:
		m.clientID = &id
		return id != m.own.node.Client, nil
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
	return m.workloadIsOutdated()
}

func (m *member) noteJournal(heard journalOrError) (stepDue bool) {
	reconnected := m.faults.journal != nil
	m.faults.journal = heard.err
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
	ownWrite := index != 0 && index <= m.own.index
	if ownWrite {
		return false
	}
	m.resyncSoon()
	return true
}

// ownPath returns the path of the node's variable, or "" while it has no subnets.
func (m *member) ownPath() string {
	if m.directory == nil || m.own.subnets == nil {
		return ""
	}
	return m.directory.NodePath(m.own.subnets[0])
}

// nextPause returns the time from a step to the next, should no input come.
func (m *member) nextPause() time.Duration {
	stepErr := cmp.Or(m.faults.step, m.faults.chores)
	retry := m.retry.After(cmp.Or(stepErr, m.faults.settings))
	due := time.Until(m.nextDue())
	switch {
	case stepErr != nil && time.Now().Before(m.agreement.lookAt):
		return min(retry, time.Until(m.agreement.lookAt))
	case stepErr != nil: // what was due is still due, and would make the member spin
		return retry
	case m.faults.settings != nil:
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
	for _, at := range []time.Time{m.agreement.lookAt, m.nextWriteBack.at, m.asking.until} {
		if !at.IsZero() {
			due = append(due, at)
		}
	}
	for _, c := range m.waitingCalls() {
		due = append(due, c.at.Add(peersWait))
	}
	return slices.MinFunc(due, time.Time.Compare)
}
