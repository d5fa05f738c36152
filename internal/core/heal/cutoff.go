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

// currentRecord returns an attachment's record, or nil. If an earlier reattachment did not finish,
// it returns the copy which that set aside, unless the runtime has made an ADD of its own since.
func currentRecord(store ledger.Store, key model.Key) *model.Attachment {
	rec, _ := store.Get(ledger.Ready, key)
	copied, _ := store.Get(ledger.Reattaching, key)
	if copied == nil {
		return rec
	}
	addedSince := rec != nil && rec.Order != copied.Order
	if addedSince {
		return rec
	}
	return copied
}

// suspects returns the attachments that may be cut off, in the order of their ADDs.
func suspects(store ledger.Store, recorded []*model.Attachment) (all []*model.Attachment, err error) {
	keys, err := store.Keys(ledger.Reattaching)
	for _, rec := range recorded {
		ready := rec.Phase == model.Attached || rec.Phase == model.Dead
		if ready && liveness.MayBeCutOff(rec) && !slices.Contains(keys, rec.Key()) {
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

// dueForReattachment returns what Reattach would mend. It changes nothing.
func dueForReattachment(ctx context.Context, h *reconcile.Host, recorded []*model.Attachment) (drift []model.Drift, err error) {
	all, err := suspects(h.Store, recorded)
	judge := newJudge(h)
	for _, rec := range all {
		if fate, _ := judge.FateOf(ctx, rec); fate == liveness.Replaced {
			drift = append(drift, namespaceDrift(rec))
		}
	}
	return drift, errors.Join(err, judge.Err())
}

func namespaceDrift(rec *model.Attachment) model.Drift {
	return model.Drift{Kind: model.NamespaceDrift, What: rec.String() + " has a new, empty namespace from Docker"}
}
