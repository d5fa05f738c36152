package agent

import (
	"context"
	"time"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
)

// followDocker attaches allocations again after a restart of dockerd. That unmounts their
// namespaces and mounts new ones, so until then it needs no word with Docker.
func (a *agent) followDocker(ctx context.Context, mounts <-chan struct{}) error {
	const spacing, longest = 500 * time.Millisecond, 10 * time.Second
	for tries, failures := 0, 0; ; tries++ {
		waiting, err := a.reattach(ctx)
		if failures++; err == nil {
			failures = 0
		}
		if !pace.Sleep(ctx, doubled(spacing, failures, longest)) {
			return nil
		}
		var again <-chan time.Time
		if waiting {
			again = time.After(doubled(spacing, tries, longest) - spacing)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-mounts:
			tries = -1
		case <-again:
		}
	}
}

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
		a.mended(drift, start, err)
	})
	return waiting, err
}
