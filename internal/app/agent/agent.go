package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sync/errgroup"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/lock"
)

const (
	// Work is quicker if less garbage is collected. At rest, that would only fill fresh pages.
	workingGC, restingGC = 400, 100
	// restTime is how long after its last work the agent gives memory back.
	restTime = 2 * time.Second
)

// options are what the operator has chosen.
type options struct {
	// listen is empty for no HTTP server.
	listen string
	// api is Nomad's, or nil.
	api *nomad.Config
	// interval is the least time between sweeps. gcDelay counts from boot.
	interval, gcDelay time.Duration
	logLevel          slog.Level
}

// agent is what the duties share.
type agent struct {
	options
	program  *hostcommand.Program
	log      *slog.Logger
	locator  *locator
	index    ledger.Index
	health   health
	metrics  *exporter
	warnings repeats
	// otherActivity counts what happens without a change of the records, such as a repair,
	// the end of a namespace, or a change of Nomad's configuration.
	otherActivity atomic.Uint64
	// rest gives memory back to the kernel once work has paused.
	rest *time.Timer
}

// run works until ctx ends, or a duty fails.
func run(ctx context.Context, p *hostcommand.Program, o options) error {
	held, err := lock.Try(duty.AgentLock)
	if errors.Is(err, lock.ErrHeld) {
		return fmt.Errorf("another agent runs on this host: %w; stop that one first", err)
	} else if err != nil {
		return err
	}
	defer held.Release()
	limitMemory()

	a := newAgent(p, o)
	running, ctx := errgroup.WithContext(ctx)
	launch := func(duties []duty.Duty) {
		for _, d := range duties {
			running.Go(func() error {
				if err := d(ctx); ctx.Err() == nil {
					return err
				}
				return nil
			})
		}
	}
	running.Go(func() error {
		duties, err := a.start(ctx, launch)
		if err != nil {
			return err
		}
		a.notify(daemon.SdNotifyReady)
		a.log.Info("ready")
		launch(duties)
		return nil
	})
	return running.Wait()
}

func newAgent(p *hostcommand.Program, o options) *agent {
	a := &agent{options: o, program: p, log: p.Logger(o.logLevel)}
	a.index.Store = ledger.Store{Dir: ledger.DefaultDir}
	a.locator = newLocator(p.Where, a.log)
	a.rest = time.AfterFunc(restTime, func() {
		debug.SetGCPercent(restingGC)
		debug.FreeOSMemory()
	})
	measured := &hostMetrics{agent: a}
	live := reconcile.Implementing[metrics.LiveMeasurer](p.Features)
	a.metrics = newExporter(exporterSources{Host: measured.families, Live: live, Index: &a.index, Health: a.health.err, Log: a.log})
	return a
}

// start launches the early duties, mends the host once, and returns the other duties. It listens to the kernel
// before it mends, so that no later change goes unheard.
func (a *agent) start(ctx context.Context, launch func([]duty.Duty)) ([]duty.Duty, error) {
	for _, user := range reconcile.Implementing[nomad.User](a.program.Features) {
		user.UseNomad(a.api)
	}
	duties := []duty.Duty{a.feedWatchdog, a.sweepDuty(duty.Reloads())}
	for _, feature := range reconcile.Implementing[duty.Bringer](a.program.Features) {
		duties = append(duties, feature.Duties(a.forFeatures())...)
	}
	for _, feature := range reconcile.Implementing[duty.EarlyBringer](a.program.Features) {
		launch(feature.EarlyDuties(a.forFeatures()))
	}
	duties = append(duties, a.answerDuty(duty.Reloads()))
	if a.listen != "" {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", a.listen)
		if err != nil {
			return nil, fmt.Errorf("--listen: %w", err)
		}
		duties = append(duties, func(ctx context.Context) error { return a.metrics.Serve(ctx, listener) })
	}
	if a.api != nil {
		duties = append(duties, a.followNomad)
	}

	watcher, err := duty.Watch(ctx)
	if err != nil {
		return nil, err
	}
	mounts, err := duty.WatchMounts()
	if err != nil {
		return nil, err
	}
	h := &healer{agent: a, watcher: watcher}
	h.mend(ctx)
	return append(duties, watcher.AwaitFailure, h.run, a.hostAddrDuty(watcher.LocalAddrs), a.dockerDuty(mounts)), nil
}

// forFeatures returns what the features' duties get of the agent.
func (a *agent) forFeatures() duty.Agent {
	return duty.Agent{
		Store:    a.index.Store,
		Log:      a.log,
		Features: a.program.Features,
		Interval: a.interval,
		Locate:   a.relocate,
		Work: func(ctx context.Context, what string, f func(context.Context, *reconcile.Host)) {
			a.work(ctx, what, repairTime, f)
		},
		SetHealth:    a.health.set,
		Activity:     a.activity,
		NoteActivity: a.noteActivity,
	}
}

// checkers returns the features that add to doctor.
func (a *agent) checkers() []survey.Checker {
	return reconcile.Implementing[survey.Checker](a.program.Features)
}

// newHost returns a handle for one piece of work, since a handle remembers what it has seen.
func (a *agent) newHost() *reconcile.Host {
	// After a flush the reconciler would log a line of information for every rule.
	level := a.logLevel
	if level > slog.LevelDebug {
		level = max(level, slog.LevelWarn)
	}
	h := a.program.NewHost(a.program.Logger(level), a.locator.current())
	h.History.By = history.ByAgent
	return h
}

// relocate reads Nomad's configuration again. A change makes all budgeted work due.
func (a *agent) relocate() conflist.Locations {
	changed := a.locator.refresh()
	if changed {
		a.noteActivity()
	}
	return a.locator.current()
}

// work runs f with a handle of its own, under a time limit that the watchdog enforces.
func (a *agent) work(ctx context.Context, what string, limit time.Duration, f func(context.Context, *reconcile.Host)) {
	end := a.health.begin(what, limit)
	defer end()
	a.rest.Stop()
	defer a.rest.Reset(restTime)
	debug.SetGCPercent(workingGC)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	f(ctx, a.newHost())
}

// reportRepair logs and counts the outcome of a repair.
func (a *agent) reportRepair(drift []model.Drift, start time.Time, err error) {
	if len(drift) > 0 {
		a.noteActivity()
		a.metrics.Repaired(drift)
	}
	if err != nil && a.warnings.isNews(cnierr.Message(err), time.Now()) {
		a.warn("cannot mend everything", err)
	}
	if err == nil && len(drift) > 0 {
		a.log.Info("mended", "took", time.Since(start).Round(time.Millisecond), "what", model.Summarize(drift))
	}
}

func (a *agent) warn(what string, err error) {
	if err != nil && !errors.Is(err, context.Canceled) {
		a.log.Warn(what, "error", cnierr.Message(err))
	}
}

// activity returns a number that stays the same while nothing happens on the host.
func (a *agent) activity() uint64 {
	_, version := a.index.Records()
	return version + a.otherActivity.Load()
}

func (a *agent) noteActivity() { a.otherActivity.Add(1) }
