package follow

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"maps"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// version is one of a node's record.
type version struct {
	// verdicts is nil if the variable cannot be understood, which counts as no report.
	verdicts verdicts
	index    uint64
	written  time.Time
}

// exchange follows the other nodes' reports, and publishes this node's.
type exchange struct {
	link
	known    *instances
	problems *problems
	log      *slog.Logger

	follower *journal.Follower[change]
	// records has the latest versions, by their variables' paths. refreshed means that all have been read once.
	records   map[string]version
	refreshed bool
	retry     nomad.Retry

	// The listeners leave what they hear here, and read peers.
	heardJournal atomic.Pointer[journal.Journal[change]]
	heardMarkers atomic.Pointer[journal.Markers]
	heardFault   atomic.Bool
	peers        atomic.Int64
	// stopListeners waits for their end.
	stopListeners func()

	publisher publisher
	silence   silence
	nextTidy  time.Time
}

func newExchange(connect nomad.Connect, known *instances, faults *problems, log *slog.Logger) *exchange {
	e := &exchange{link: link{connect: connect}, known: known, problems: faults, log: log, records: map[string]version{}}
	e.follower = journal.NewFollower[change](e)
	e.stopListeners = func() {}
	e.retry.Eager = true
	e.nextTidy = time.Now().Add(about(tidyPeriod))
	return e
}

func (e *exchange) run(ctx context.Context) {
	defer e.close()
	defer func() { e.stopListeners() }()
	pace.Runner{Wake: e.known.exchangeNow, Period: silenceStep}.Run(ctx, func(bool) pace.Next {
		registryWorks := e.known.isListed()
		err := e.follow(ctx)
		if ctx.Err() != nil {
			return pace.Next{}
		}
		e.problems.setFault(ofReports, err)
		pause := e.retry.After(err)
		// An outage is waited out. A token that reads services but no reports leaves every instance unwatched.
		_, lasts := errors.AsType[nomad.ConfigError](err)
		if err == nil || (lasts && registryWorks) {
			e.known.setReportsRead()
		}
		if err != nil {
			e.close()
			e.silence.forget()
			again := time.Now().Add(pause)
			return pace.Next{NotBefore: again, Due: again}
		}
		return pace.Next{Due: e.publishIfDue(ctx)}
	})
}

// follow takes in the news of the other nodes.
func (e *exchange) follow(ctx context.Context) error {
	if err := e.open(); err != nil {
		return err
	}
	step, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if !e.refreshed {
		if err := e.refresh(step); err != nil {
			return err
		}
		e.restartListeners(ctx)
	}

	if j := e.heardJournal.Swap(nil); j != nil {
		e.follower.HearJournal(*j)
	}
	if markers := e.heardMarkers.Swap(nil); markers != nil {
		e.follower.HearMarkers(*markers)
	}
	takeIn := e.follower.Follow
	if e.heardFault.Swap(false) {
		takeIn = e.follower.CatchUp // It meets the same fault, if that lasts.
	}
	if err := takeIn(step); err != nil {
		e.heardFault.Store(true)
		return err
	}
	if e.follower.Rewound() {
		e.restartListeners(ctx)
	}
	e.peers.Store(int64(len(e.records)))
	if err := e.noticeSilence(step); err != nil {
		return err
	}
	return e.tidyIfDue(step)
}

func (e *exchange) refresh(ctx context.Context) error {
	if err := e.client.CheckNamespace(ctx); err != nil {
		return err
	}
	err := e.follower.Refresh(ctx)
	e.refreshed = err == nil
	return err
}

func (e *exchange) restartListeners(ctx context.Context) {
	e.stopListeners()
	e.heardJournal.Store(nil)
	e.heardMarkers.Store(nil)
	ctx, cancel := context.WithCancel(ctx)
	l := journal.Listener{Connect: e.connect, Dir: channelDir, Peers: func() int { return int(e.peers.Load()) }}
	var running sync.WaitGroup
	running.Go(func() {
		journal.ListenToJournal(ctx, l, func(j journal.Journal[change], err error) {
			if err != nil {
				e.heardFault.Store(true)
			} else {
				e.heardJournal.Store(&j)
			}
			pace.Wake(e.known.exchangeNow)
		})
	})
	running.Go(func() {
		l.ListenToMarkers(ctx, func(markers journal.Markers) {
			e.heardMarkers.Store(&markers)
			pace.Wake(e.known.exchangeNow)
		})
	})
	e.stopListeners = func() {
		cancel()
		running.Wait()
	}
}

// Channel implements journal.Replica.
func (e *exchange) Channel() journal.Channel { return journal.Open(e.client, channelDir) }

// Paths implements journal.Replica.
func (e *exchange) Paths() iter.Seq[string] { return maps.Keys(e.records) }

// IndexAt implements journal.Replica.
func (e *exchange) IndexAt(variable string) uint64 { return e.records[variable].index }

// Take implements journal.Replica.
func (e *exchange) Take(variable string, v nomad.Variable) {
	taken := version{index: v.Index, written: time.Unix(0, v.Written)}
	stored, err := nomad.Decode[record](variable, v)
	if err != nil {
		e.log.Warn("cannot read a node's report on its checks", "error", err)
	} else if v.Index != 0 {
		taken.verdicts = verdicts{}.with(stored.Groups)
	}
	e.note(variable, taken)
}

// Apply implements journal.Replica.
func (e *exchange) Apply(variable string, c change) (applied bool) {
	after, applied := c.applyTo(e.records[variable])
	if applied {
		e.note(variable, version{verdicts: after, index: c.Index, written: time.Now()})
	}
	return applied
}

func (e *exchange) note(variable string, v version) {
	e.records[variable] = v
	if v.index == 0 {
		delete(e.records, variable)
	}
	node := path.Base(variable)
	delete(e.silence.steps, node)
	e.known.setReport(node, v.verdicts)
}
