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
	const longestPeriod = 15 * time.Second
	var cost budget
	pace.Runner{Period: min(a.interval, longestPeriod)}.Run(ctx, func(bool) pace.Next {
		activity := a.activity()
		if !cost.Due(activity) {
			return pace.Next{}
		}
		var foundIdle bool
		cost.Spend(activity, func() {
			a.work(ctx, "search for ended allocations", sweepTime, func(ctx context.Context, h *reconcile.Host) {
				var err error
				foundIdle, err = a.removeEnded(ctx, h)
				a.warn("cannot remove the allocations that have ended", err)
			})
		})
		if foundIdle {
			cost.Reset() // Nomad may report their end at any time, with no sign of it on the host
		}
		return pace.Next{}
	})
	return nil
}

// removeEnded asks Nomad only about allocations that have no process. foundIdle says that
// there were some.
func (a *agent) removeEnded(ctx context.Context, h *reconcile.Host) (foundIdle bool, err error) {
	records, _ := a.index.Records()
	allocations := slices.DeleteFunc(records, func(rec *model.Attachment) bool { return !model.IsAllocation(rec.ContainerID) })
	idle, err := unoccupied(ctx, allocations)
	if len(idle) == 0 {
		return false, err
	}
	ended, askErr := a.stoppedInNomad(ctx, idle)
	ended, lookErr := unoccupied(ctx, ended) // a task may have started since
	err = errors.Join(askErr, lookErr)
	for _, rec := range ended {
		a.log.Info("removing an allocation that has ended without a DEL", "attachment", rec.String())
		err = errors.Join(err, detach.Evict(ctx, h, liveness.EndedByRuntime(rec)))
	}
	return true, err
}

// stoppedInNomad returns those whose allocation Nomad reports as stopped. One that Nomad does
// not know is left out, since the API may be another cluster's.
func (a *agent) stoppedInNomad(ctx context.Context, records []*model.Attachment) (stopped []*model.Attachment, err error) {
	const requestTime = 5 * time.Second
	client, err := nomad.New(*a.api) // the token and the certificates may have been renewed
	if err != nil {
		return nil, err
	}
	defer client.Close()
	for _, rec := range records {
		request, cancel := context.WithTimeout(ctx, requestTime)
		alloc, askErr := client.Allocation(request, rec.ContainerID)
		cancel()
		err = errors.Join(err, askErr)
		if errors.Is(askErr, nomad.ErrUnreachable) {
			break
		}
		if alloc != nil && alloc.State == nomad.Stopped {
			stopped = append(stopped, rec)
		}
	}
	return stopped, err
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
