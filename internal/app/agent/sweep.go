package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const sweepTime = 5 * time.Minute

// sweepDuty does the work of the repair timer at each interval. After a reload all of it is due.
func (a *agent) sweepDuty(reloads <-chan struct{}) duty.Duty {
	return func(ctx context.Context) error {
		s := sweeps{agent: a}
		pace.Runner{Wake: reloads, Period: a.interval}.Run(ctx, func(reloaded bool) pace.Next {
			if reloaded {
				s = sweeps{agent: a}
			}
			a.relocate()
			s.runDue(ctx)
			return pace.Next{}
		})
		return nil
	}
}

// sweeps knows when the parts of a sweep are next due.
type sweeps struct {
	*agent
	tidying, examining budget
	// broken says that doctor has found an error, which the operator may be mending.
	broken bool
}

func (s *sweeps) runDue(ctx context.Context) {
	activity := s.activity()
	tidy := s.tidying.Due(activity) || s.inputChanged()
	examine := s.examinationDue(activity)
	if tidy {
		// After a boot, Nomad's allocations get time to return to their old addresses.
		collects := ledger.Now() >= s.gcDelay
		s.tidying.Spend(activity, func() {
			s.work(ctx, "sweep", sweepTime, func(ctx context.Context, h *reconcile.Host) { s.tidy(ctx, h, collects) })
		})
		if !collects {
			s.tidying.Reset()
		}
	}
	if examine {
		s.examining.Spend(activity, func() { s.work(ctx, "sweep", sweepTime, s.examine) })
	}
	if tidy {
		s.metrics.Swept()
	}
}

// inputChanged reports whether the operator has changed a file that a feature's rules come from.
func (s *sweeps) inputChanged() bool {
	h := s.newHost()
	watchers := reconcile.Implementing[duty.InputWatcher](s.program.Features)
	return slices.ContainsFunc(watchers, func(w duty.InputWatcher) bool { return w.InputChanged(h) })
}

// examinationDue reports whether doctor should run. Only the metrics show what it finds.
func (s *sweeps) examinationDue(activity uint64) bool {
	// doctor costs the most, so even on a busy host it gets only a hundredth of a core.
	const leastRest = 100
	wanted := s.examining.Due(activity) || s.broken
	return s.listen != "" && wanted && s.examining.Rested(leastRest)
}

// tidy does what `repair` does, and with collects also what `gc` does.
func (s *sweeps) tidy(ctx context.Context, h *reconcile.Host, collects bool) {
	start := time.Now()
	drift, err := heal.Repair(ctx, h)
	s.reportRepair(drift, start, err)
	if !collects {
		return
	}
	where := s.locator.current()
	// A conflist's leases are part of the proof that a stock container is dead.
	err = where.RequireConflistDirs()
	if err != nil {
		s.warn("collecting nothing", err)
		return
	}
	files, err := where.Conflists()
	found, gcErr := heal.CollectHost(ctx, h, conflist.Leased(files), false)
	s.warn("cannot collect everything", errors.Join(err, gcErr))
	if len(found) > 0 {
		s.noteActivity()
		s.log.Info("collected what dead containers left", "leftovers", len(found))
	}
}

func (s *sweeps) examine(ctx context.Context, h *reconcile.Host) {
	report, err := s.runDoctor(ctx, h)
	s.warn("cannot examine the host", err)
	s.broken = err != nil || report.HasErrors()
	s.metrics.Examined(report)
}
