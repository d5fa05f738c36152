package agent

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/doctor"
	"nomad-bridge-cni/internal/gc"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/reconcile"
	"nomad-bridge-cni/internal/repair"
)

const sweepTime = 5 * time.Minute

// sweeper returns the duty that does the timer's work. It takes SIGHUP from now on.
func (a *agent) sweeper() duty {
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGHUP)
	return func(ctx context.Context) error {
		var last pace
		for timer := time.NewTimer(0); ; timer.Reset(a.Interval) {
			select {
			case <-ctx.Done():
				return nil
			case <-asked:
				last = pace{}
			case <-timer.C:
			}
			if activity := a.activity(); last.due(activity) || a.newHost().PolicyChanged() {
				collects := ledger.Now() >= a.GCDelay
				last = measure(activity, func() {
					a.work(ctx, "sweep", sweepTime, func(ctx context.Context, h *reconcile.Host) { a.sweep(ctx, h, collects) })
				})
				if a.metrics.Swept(); !collects {
					last = pace{}
				}
			}
		}
	}
}

// sweep does what `repair` and `gc` do, and what `doctor` does if there is anyone to tell.
// After a boot it does not collect, so that Nomad's allocations get their old addresses.
func (a *agent) sweep(ctx context.Context, h *reconcile.Host, collects bool) {
	start := time.Now()
	drift, err := repair.Host(ctx, h)
	a.mended(drift, start, err)
	files, err := conflist.Load(a.ConfigDirs)
	a.warn("cannot read the conflists", err)
	if collects {
		found, err := gc.Host(ctx, h, doctor.Leased(files), false)
		a.warn("cannot collect everything", err)
		if len(found) > 0 {
			a.drifts.Add(1)
			a.log.Info("collected what dead containers left", "leftovers", len(found))
		}
	}
	if a.Listen != "" {
		report, err := doctor.Examine(ctx, h, doctor.Input{Files: files, PluginDirs: config.PluginPath(os.Getenv), NomadConfig: a.NomadConfig})
		a.warn("cannot examine the host", err)
		a.metrics.Examined(report)
	}
}
