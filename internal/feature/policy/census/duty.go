package census

import (
	"context"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

const (
	// glancePeriod is how often the agent looks for new allocations, which costs Nomad nothing.
	glancePeriod = 2 * time.Second
	// renewalPeriod is the longest time between censuses, and the shortest after one that has failed.
	renewalPeriod = 30 * time.Second
)

// Duties implements duty.Bringer. It adds the census to the policy's other duties.
func (f Feature) Duties(a duty.Agent) []duty.Duty {
	if err := shareFlags(f.taker.flags); err != nil {
		a.Log.Warn("doctor cannot use this agent's way to Nomad", "error", err)
	}
	w := &watch{Agent: a, taker: f.taker, records: ledger.Index{Store: a.Store}}
	return append(f.Feature.Duties(a), func(ctx context.Context) error {
		pace.Runner{Period: glancePeriod}.Run(ctx, func(bool) pace.Next { return w.glance(ctx) })
		return nil
	})
}

// watch keeps the agent's census fresh.
type watch struct {
	duty.Agent
	taker   *taker
	records ledger.Index
	// dirs are looked for again at the time renewal, which is zero while the host has no policy.
	dirs    allocDirs
	renewal time.Time
	// ids and keys are the allocations and the records that the latest glance has seen.
	ids  []string
	keys []model.Key
}

// relist notes which allocations and records there are, and reports whether any has come or gone.
func (w *watch) relist() bool {
	ids, _ := w.dirs.ids()                // A census reports this error,
	keys, _ := w.Store.Keys(ledger.Ready) // and a repair this one.
	changed := !slices.Equal(ids, w.ids) || !slices.Equal(keys, w.keys)
	w.ids, w.keys = ids, keys
	return changed
}

// glance takes a census if the host has a policy, and if anything has changed or the last one is old.
func (w *watch) glance(ctx context.Context) pace.Next {
	old := !time.Now().Before(w.renewal)
	if !old {
		changed := w.relist()
		if !changed {
			return pace.Next{}
		}
	}
	part, _ := policy.FilesIn(w.Store).Read() // A repair reports this error.
	if len(part.Realms) == 0 {
		w.renewal = time.Time{}
		w.taker.latest.Store(nil)
		return pace.Next{}
	}
	if old {
		w.renewal = time.Now().Add(min(w.Interval, renewalPeriod))
	}
	var census policy.Census
	w.Work(ctx, "census of the allocations", func(ctx context.Context, h *reconcile.Host) {
		if old {
			w.dirs = findAllocDirs(h.Where)
		}
		census = w.renew(ctx, h)
		w.rename(ctx, h, part, census)
	})
	if census.Failure != "" {
		return pace.Next{NotBefore: w.renewal}
	}
	return pace.Next{}
}

// renew takes a census, and has the metrics and doctor's findings follow if it differs from the last.
func (w *watch) renew(ctx context.Context, h *reconcile.Host) policy.Census {
	before := w.taker.latest.Load()
	census := w.taker.take(ctx, h, w.dirs)
	if before == nil {
		before = &policy.Census{}
	}
	newlyFailed := census.Failure != "" && before.Failure == ""
	if newlyFailed && ctx.Err() == nil {
		w.Log.Warn("cannot tell whether allocations run outside the policy", "error", census.Failure)
	}
	sameAllocations := slices.EqualFunc(before.Allocations, census.Allocations, func(a, b model.Placement) bool { return a.Job == b.Job })
	if !sameAllocations || (census.Failure == "") != (before.Failure == "") {
		w.NoteActivity()
	}
	return census
}

// rename gives each container under a policy the identity that Nomad has for it.
func (w *watch) rename(ctx context.Context, h *reconcile.Host, part policy.Part, census policy.Census) {
	actual := map[string]model.Job{}
	for _, allocation := range census.Allocations {
		actual[allocation.Job.Alloc] = allocation.Job
	}
	if len(actual) == 0 {
		return
	}
	records, _ := w.records.Records()
	for _, rec := range records {
		job, known := actual[rec.ContainerID]
		if !known || job.Identity() == rec.Job.Identity() || part.RealmOf(rec.Network.Name) == nil {
			continue
		}
		if err := setJob(ctx, h, rec.Key(), job); err != nil {
			w.Log.Warn("cannot give a container its true identity", "attachment", rec.String(), "error", cnierr.Message(err))
			continue
		}
		w.Log.Warn("gave a container its true identity", "attachment", rec.String(), "namespace", job.Namespace, "job", job.ID)
	}
}

// setJob changes the identity in a record, unless its container has left.
func setJob(ctx context.Context, h *reconcile.Host, key model.Key, job model.Job) error {
	unlock, err := h.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := h.Store.Get(ledger.Ready, key)
	if rec == nil || h.Store.Has(ledger.Pending, key) {
		return err
	}
	rec.Job = job
	_, err = h.Update(ctx, reconcile.PutRecord{Record: rec})
	return err
}
