// Package agent keeps the host in line with the ledger between calls. It runs a few
// duties side by side, and each does its work through the same code as the operator's
// commands. All that it knows is in the ledger, so it may be killed at any moment.
package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"nomad-bridge-cni/internal/app/agent/exporter"
	"nomad-bridge-cni/internal/app/doctor"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/lock"
)

// Name is the program's.
const Name = "nomad-bridge-agent"

// Config is what the operator has chosen.
type Config struct {
	// Listen is empty for no HTTP server.
	Listen string
	// Locations are those at the start. The duties ask the locator for the latest.
	Locations conflist.Locations
	// Nomad is Nomad's API, or nil.
	Nomad *nomad.Config
	// Interval is the least time between sweeps. GCDelay counts from boot.
	Interval, GCDelay time.Duration
	LogLevel          slog.Level
	Stderr            io.Writer
	// Checkers are the features that have checks or metrics.
	Checkers []doctor.Checker
}

// agent is what the duties share.
type agent struct {
	Config
	log     *slog.Logger
	locator *locator
	index   ledger.Index
	health  health
	metrics *exporter.Exporter
	// stirs counts the times that the host was found out of order, a namespace ended,
	// or Nomad's configuration changed.
	stirs atomic.Uint64
	// rest gives memory back to the kernel once work has paused.
	rest *time.Timer
}

// Run works until ctx ends.
func Run(ctx context.Context, c Config) error {
	held, err := lock.Try(duty.AgentLock)
	if errors.Is(err, lock.ErrHeld) {
		return fmt.Errorf("another agent runs on this host: %w; stop that one first", err)
	} else if err != nil {
		return err
	}
	defer held.Release()
	// A soft limit, which trades time for memory while a thousand containers are compared.
	debug.SetMemoryLimit(24 << 20)

	a := &agent{Config: c, log: c.logger(c.LogLevel), index: ledger.Index{Store: ledger.Store{Dir: ledger.DefaultDir}}}
	a.locator = newLocator(c.Locations, a.log)
	a.rest = time.AfterFunc(restTime, func() {
		debug.SetGCPercent(restingGC)
		debug.FreeOSMemory()
	})
	a.metrics = exporter.New(exporter.Sources{Host: new(survey{agent: a}).families, Index: &a.index, Health: a.health.err, Log: a.log})
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	duties, err := a.start(ctx)
	if err != nil {
		return err
	}
	a.notify(daemon.SdNotifyReady)
	a.log.Info("ready")
	var running sync.WaitGroup
	failures := make([]error, len(duties))
	for i, run := range duties {
		running.Go(func() {
			if err := run(ctx); err != nil && ctx.Err() == nil {
				failures[i] = err
				stop(err)
			}
		})
	}
	running.Wait()
	return errors.Join(failures...)
}

// start mends the host once, and returns the duties. By then no change can go unheard.
func (a *agent) start(ctx context.Context) ([]duty.Duty, error) {
	duties := []duty.Duty{a.feedWatchdog, a.sweeper(), a.clusterKeeper()}
	if a.Listen != "" {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", a.Listen)
		if err != nil {
			return nil, fmt.Errorf("--listen: %w", err)
		}
		duties = append(duties, func(ctx context.Context) error { return a.metrics.Serve(ctx, listener) })
	}
	if a.Nomad != nil {
		duties = append(duties, a.followNomad)
	}
	watcher, err := duty.Watch(ctx)
	if err != nil {
		return nil, err
	}
	mounts := make(chan struct{}, 1)
	if err := duty.Mounts(mounts); err != nil {
		return nil, err
	}
	duties = append(duties, a.hostAddrFollower(watcher.LocalAddrs))
	h := &healer{agent: a, watcher: watcher}
	h.mend(ctx)
	return append(duties, h.run, func(ctx context.Context) error { return a.followDocker(ctx, mounts) }), nil
}

func (c Config) logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(c.Stderr, &slog.HandlerOptions{Level: level}))
}

// newHost returns a handle for one piece of work, since a handle remembers what it has seen.
func (a *agent) newHost() *reconcile.Host {
	// After a flush the reconciler has a line of information for every rule.
	level := a.LogLevel
	if level > slog.LevelDebug {
		level = max(level, slog.LevelWarn)
	}
	h := reconcile.NewHost(config.DefaultOptions, a.logger(level), os.Environ(), a.Stderr)
	h.History.By = history.ByAgent
	where := a.locator.current()
	h.Docker = where.Docker
	h.DockerIsGuessed = where.DockerIsGuessed()
	h.PluginDirs = where.PluginDirs
	return h
}

// relocate reads Nomad's configuration again. A change makes the paced work due.
func (a *agent) relocate() {
	changed := a.locator.refresh()
	if changed {
		a.stirs.Add(1)
	}
}

const (
	restTime = 2 * time.Second
	// Work is quicker for collecting less garbage. At rest, that would only fill fresh pages.
	workingGC, restingGC = 400, 100
)

// work runs f with a handle of its own, under a time limit that the watchdog enforces.
func (a *agent) work(ctx context.Context, what string, limit time.Duration, f func(context.Context, *reconcile.Host)) {
	defer a.health.begin(what, limit)()
	a.rest.Stop()
	defer a.rest.Reset(restTime)
	debug.SetGCPercent(workingGC)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	f(ctx, a.newHost())
}

// mended reports the outcome of a repair.
func (a *agent) mended(drift []model.Drift, start time.Time, err error) {
	if len(drift) > 0 {
		a.stirs.Add(1)
		a.metrics.Repaired(drift)
	}
	if err != nil {
		a.warn("cannot mend everything", err)
	} else if len(drift) > 0 {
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
	return version + a.stirs.Load()
}
