package detach

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/chain"
)

const (
	// sweepTime bounds what a call spends on other attachments' unfinished work. The cleanup after a
	// teardown that has begun may run past it.
	sweepTime = 3 * time.Second
	// finishTime bounds the work on one attachment, so that a hung delegate does not
	// use up the time of all the rest.
	finishTime = 10 * time.Second
)

// ReapAndLoad returns an attachment's record, or nil. unfinished means that a call on it died or
// failed, and any delegates of that call that still run are then killed. The error is for a record
// that is damaged. It needs the attachment's lock.
func ReapAndLoad(h *reconcile.Host, key model.Key) (rec *model.Attachment, unfinished bool, err error) {
	unfinished = h.Store.Has(ledger.Pending, key)
	rec, err = h.Store.Latest(key)
	if rec != nil && unfinished {
		h.Tolerate("cannot end the delegates of a killed call", chain.Reap(rec.Tag))
	}
	return rec, unfinished, err
}

// Sweep undoes, in passing, the attachments whose ADD or DEL died or failed.
func Sweep(ctx context.Context, h *reconcile.Host, except model.Key) {
	keys, err := h.Store.Keys(ledger.Pending)
	h.Tolerate("cannot look for unfinished calls", err)
	if len(keys) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, sweepTime)
	defer cancel()
	for _, key := range keys {
		if key != except && ctx.Err() == nil {
			_, err := finish(ctx, h, key, ledger.Now())
			h.Tolerate("cannot finish an earlier call", err)
		}
	}
}

// FinishAll is Sweep for a caller that has time and wants to know: it does not wait
// for a failed removal's pause to end, and returns what it undid.
func FinishAll(ctx context.Context, h *reconcile.Host) (finished []*model.Attachment, err error) {
	defer h.Finish()
	keys, err := h.Store.Keys(ledger.Pending)
	for _, key := range keys {
		one, cancel := context.WithTimeout(ctx, finishTime)
		rec, finishErr := finish(one, h, key, ledger.Now()+reconcile.RetryPause)
		cancel()
		err = errors.Join(err, finishErr)
		if rec != nil && finishErr == nil {
			finished = append(finished, rec)
		}
	}
	return finished, err
}

// Unfinished returns those of the pending records on which no call is at work. It
// changes nothing.
func Unfinished(store ledger.Store, pending []*model.Attachment) []*model.Attachment {
	return slices.DeleteFunc(slices.Clone(pending), func(rec *model.Attachment) bool {
		return ledger.Held(store.AttachmentLock(rec.Key())) || !store.Has(ledger.Pending, rec.Key())
	})
}

// finish undoes an attachment and returns it, if it is unfinished, its retry is due by
// the time dueBy, and no call is at work on it. A damaged record is left to gc.
func finish(ctx context.Context, h *reconcile.Host, key model.Key, dueBy time.Duration) (*model.Attachment, error) {
	unlock, err := h.TryLock(key)
	if err != nil {
		return nil, nil // whoever has the lock is at work on it
	}
	defer unlock()
	rec, unfinished, _ := ReapAndLoad(h, key)
	if rec == nil || !unfinished || rec.RetryAt > dueBy {
		return nil, nil
	}
	h.Log.Info("undoing an unfinished call", "attachment", key)
	err = reclaim(ctx, h, rec, "a call did not finish")
	if err != nil {
		rec.RetryAt = ledger.Now() + reconcile.RetryPause
		h.Tolerate("cannot note what is left", h.Store.Put(rec))
	}
	return rec, err
}
