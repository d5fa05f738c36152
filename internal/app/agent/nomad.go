package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// followNomad removes the attachments of allocations that have ended without a DEL, as
// one does that is stopping when its Nomad agent restarts.
func (a *agent) followNomad(ctx context.Context) error {
	const often = 15 * time.Second
	var last effort
	for {
		if activity := a.activity(); last.due(activity) {
			var open bool
			last = measure(activity, func() {
				a.work(ctx, "search for ended allocations", sweepTime, func(ctx context.Context, h *reconcile.Host) {
					var err error
					open, err = a.removeEnded(ctx, h)
					a.warn("cannot remove the allocations that have ended", err)
				})
			})
			if open {
				last = effort{}
			}
		}
		if !pace.Sleep(ctx, min(a.Interval, often)) {
			return nil
		}
	}
}

// removeEnded asks only about allocations that have no process. open says that there were
// some. One that Nomad does not know stays, since the API may be another cluster's.
func (a *agent) removeEnded(ctx context.Context, h *reconcile.Host) (open bool, err error) {
	const patience = 5 * time.Second
	records, _ := a.index.Records()
	idle, err := unoccupied(ctx, slices.DeleteFunc(records, func(rec *model.Attachment) bool { return !model.IsAllocation(rec.ContainerID) }))
	if len(idle) == 0 {
		return false, err
	}
	client, err := nomad.New(*a.Nomad) // the token and the certificates may have been renewed
	if err != nil {
		return true, err
	}
	defer client.Close()
	var ended []*model.Attachment
	for _, rec := range idle {
		asking, cancel := context.WithTimeout(ctx, patience)
		alloc, askErr := client.Allocation(asking, rec.ContainerID)
		cancel()
		if err = errors.Join(err, askErr); errors.Is(askErr, nomad.ErrUnreachable) {
			break
		} else if alloc != nil && alloc.State == nomad.Stopped {
			ended = append(ended, rec)
		}
	}
	ended, lookErr := unoccupied(ctx, ended) // a task may have started since
	for _, rec := range ended {
		a.log.Info("removing an allocation that has ended without a DEL", "attachment", rec.String())
		err = errors.Join(err, detach.Evict(ctx, h, liveness.EndedByRuntime(rec)))
	}
	return true, errors.Join(err, lookErr)
}

// unoccupied returns those whose namespace is proved to have no process.
func unoccupied(ctx context.Context, records []*model.Attachment) ([]*model.Attachment, error) {
	if len(records) == 0 {
		return nil, nil
	}
	occupied, err := liveness.ReadOccupancy(ctx)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(records, func(rec *model.Attachment) bool {
		netns := sandbox.Reopen(rec.Sandbox, "") // without its path, it lasts only while it is in use
		defer netns.Close()
		return netns == nil || occupied.Has(netns)
	}), nil
}
