package heal

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
)

// This file gives Nomad's Docker allocations their network back after a restart
// of dockerd. That puts each in a new, empty namespace, and Nomad calls no plugin.
//
// It repeats the runtime's own ADD, through every plugin of the conflist, so that the
// drop-in's steps and the plugins that follow ours do their part as well.

func newJudge(h *reconcile.Host) *liveness.Judge {
	return liveness.NewJudge(h.Docker, h.DockerIsGuessed)
}

// currentRecord returns an attachment's record, or nil. Where an earlier try did not finish, its
// copy stands for that, unless the runtime has made an ADD of its own since.
func currentRecord(store ledger.Store, key model.Key) *model.Attachment {
	rec, _ := store.Get(ledger.Ready, key)
	if copied, _ := store.Get(ledger.Reattaching, key); copied != nil && (rec == nil || rec.Order == copied.Order) {
		return copied
	}
	return rec
}

// suspects returns the attachments that may be cut off, oldest first, as their ADDs came.
func suspects(store ledger.Store, recorded []*model.Attachment) (all []*model.Attachment, err error) {
	keys, err := store.Keys(ledger.Reattaching)
	for _, rec := range recorded {
		if (rec.Phase == model.Attached || rec.Phase == model.Dead) && liveness.MayBeCutOff(rec) && !slices.Contains(keys, rec.Key()) {
			keys = append(keys, rec.Key())
		}
	}
	for _, key := range keys {
		if rec := currentRecord(store, key); rec != nil {
			all = append(all, rec)
		}
	}
	slices.SortFunc(all, func(a, b *model.Attachment) int { return cmp.Compare(a.Order, b.Order) })
	return all, err
}

// dueForReattachment returns what All would mend. It changes nothing.
func dueForReattachment(ctx context.Context, h *reconcile.Host, recorded []*model.Attachment) (drift []model.Drift, err error) {
	all, err := suspects(h.Store, recorded)
	judge := newJudge(h)
	for _, rec := range all {
		if fate, _ := judge.FateOf(ctx, rec); fate == liveness.Replaced {
			drift = append(drift, driftOf(rec))
		}
	}
	return drift, errors.Join(err, judge.Err())
}

func driftOf(rec *model.Attachment) model.Drift {
	return model.Drift{Kind: model.NamespaceDrift, What: rec.String() + " has a new, empty namespace from Docker"}
}
