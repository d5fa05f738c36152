package agent

import (
	"context"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
)

// dockerDuty attaches allocations again after a restart of dockerd. A restart unmounts their
// namespaces and mounts new ones, so Docker need not be asked until the mounts change.
func (a *agent) dockerDuty(mounts <-chan struct{}) duty.Duty {
	spacing := pace.Backoff{First: 500 * time.Millisecond, Longest: 10 * time.Second}
	return func(ctx context.Context) error {
		// failures counts the attempts in a row that failed, and tries all since the mounts last changed.
		var failures, tries int
		pace.Runner{Wake: mounts}.Run(ctx, func(mountsChanged bool) pace.Next {
			if mountsChanged {
				tries = 0
			}
			waiting, err := a.reattach(ctx)
			if err != nil {
				failures++
			} else {
				failures = 0
			}
			next := pace.Next{NotBefore: time.Now().Add(spacing.Pause(failures))}
			if waiting {
				next.Due = time.Now().Add(spacing.Pause(tries))
			}
			tries++
			return next
		})
		return nil
	}
}

// reattach makes one attempt. waiting says that an allocation is still cut off, and may yet be attached.
func (a *agent) reattach(ctx context.Context) (waiting bool, err error) {
	a.work(ctx, "attachment of Docker's namespaces", sweepTime, func(ctx context.Context, h *reconcile.Host) {
		start := time.Now()
		var suspects []*model.Attachment
		outlines, _ := a.index.Records()
		for _, outline := range outlines {
			if !liveness.MayBeCutOff(outline) {
				continue
			}
			if rec, _ := h.Store.Get(ledger.Ready, outline.Key()); rec != nil {
				suspects = append(suspects, rec)
			}
		}
		var drift []model.Drift
		drift, waiting, err = heal.Reattach(ctx, h, suspects)
		a.reportRepair(drift, start, err)
	})
	return waiting, err
}
