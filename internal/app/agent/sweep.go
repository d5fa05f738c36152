package agent

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/app/doctor"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const sweepTime = 5 * time.Minute

// sweeper returns the duty that does the timer's work. It takes SIGHUP from now on.
func (a *agent) sweeper() duty.Duty {
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGHUP)
	return func(ctx context.Context) error {
		s := sweeps{agent: a}
		for timer := time.NewTimer(0); ; timer.Reset(a.Interval) {
			select {
			case <-ctx.Done():
				return nil
			case <-asked:
				s = sweeps{agent: a}
			case <-timer.C:
			}
			a.relocate()
			s.runDue(ctx)
		}
	}
}

// sweeps knows when the parts of a sweep are next due.
type sweeps struct {
	*agent
	tidied, examined effort
	// broken says that doctor has found an error, which the operator may be mending.
	broken bool
}

func (s *sweeps) runDue(ctx context.Context) {
	// doctor costs the most, so even on a busy host it gets only a hundredth of a core.
	const doctorShare = 100
	activity := s.activity()
	tidy := s.tidied.due(activity) || s.newHost().PolicyChanged()
	examine := s.Listen != "" && (s.examined.due(activity) || s.broken) && s.examined.rested(doctorShare)
	if tidy {
		// After a boot, Nomad's allocations get time to return to their old addresses.
		collects := ledger.Now() >= s.GCDelay
		s.tidied = measure(activity, func() {
			s.work(ctx, "sweep", sweepTime, func(ctx context.Context, h *reconcile.Host) { s.tidy(ctx, h, collects) })
		})
		if !collects {
			s.tidied = effort{}
		}
	}
	if examine {
		s.examined = measure(activity, func() { s.work(ctx, "sweep", sweepTime, s.examine) })
	}
	if tidy {
		s.metrics.Swept()
	}
}

// tidy does what `repair` and `gc` do.
func (s *sweeps) tidy(ctx context.Context, h *reconcile.Host, collects bool) {
	start := time.Now()
	drift, err := heal.Repair(ctx, h)
	if s.mended(drift, start, err); !collects {
		return
	}
	where := s.locator.current()
	// A conflist's leases are part of the proof that a stock container is dead.
	err = where.RequireConflistDirs()
	if err != nil {
		s.warn("collecting nothing", err)
		return
	}
	files, err := conflist.Load(where.ConflistDirs)
	found, gcErr := heal.CollectHost(ctx, h, conflist.Leased(files), false)
	s.warn("cannot collect everything", errors.Join(err, gcErr))
	if len(found) > 0 {
		s.stirs.Add(1)
		s.log.Info("collected what dead containers left", "leftovers", len(found))
	}
}

func (s *sweeps) examine(ctx context.Context, h *reconcile.Host) {
	var report *doctor.Report
	where := s.locator.current()
	files, err := conflist.Load(where.ConflistDirs)
	if err == nil {
		report, err = doctor.Examine(ctx, h, doctor.Input{Files: files, Locations: where, Features: s.Checkers})
	}
	s.warn("cannot examine the host", err)
	s.broken = err != nil || report.HasErrors()
	s.metrics.Examined(report)
}
