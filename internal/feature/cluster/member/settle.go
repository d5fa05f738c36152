package member

import (
	"context"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/model"
)

// Peers read a list of jobs a moment after the servers have it. Until then they judge by the
// one before, so an address that has passed to another job stays closed to them that long.

// sentList is a list of jobs that the servers have taken.
type sentList struct {
	jobs []model.Container
	// readBy is when every peer that follows the servers has read it, or a later one. It is
	// zero until the change marker has been moved.
	readBy time.Time
}

// startSettling starts the wait for the lists that the change marker has just announced.
func (m *member) startSettling() {
	const leastTime = 2 * time.Second
	for i, list := range m.unsettled {
		if list.readBy.IsZero() {
			m.unsettled[i].readBy = time.Now().Add(leastTime + 2*restAmong(len(m.mesh.Peers)))
		}
	}
}

// settle tells the ledger which jobs the peers can still know of.
func (m *member) settle(ctx context.Context) (err error) {
	jobs, read := knownAt(m.unsettled, time.Now())
	if read == 0 {
		return nil
	}
	m.work(ctx, func(ctx context.Context, h *reconcile.Host) {
		err = cluster.ReplacePublication(ctx, h, m.config.Name, jobs)
	})
	if err == nil {
		m.unsettled = slices.Delete(m.unsettled, 0, read)
	}
	return err
}

// knownAt returns how many of the lists every peer has read, and the jobs of the last of those
// and of all later ones.
func knownAt(lists []sentList, now time.Time) (jobs []model.Container, read int) {
	for _, list := range lists {
		if !list.readBy.IsZero() && !now.Before(list.readBy) {
			jobs = nil
			read++
		}
		jobs = append(jobs, list.jobs...)
	}
	return jobs, read
}
