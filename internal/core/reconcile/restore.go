package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// Some rules can be written only by the driver, which must not run under the host
// lock. A comparison notes in the records whose are lost, and they are restored
// afterwards: by the same call, or if that cannot, by the next.

// RetryPause is how long calls leave a delegate alone that has failed at work which was
// not their own.
const RetryPause = 30 * time.Second

// noteLostRules reports whether any attachment is waiting for its driver's rules.
func (t *tx) noteLostRules(out *Outcome) (waiting bool) {
	for _, rec := range out.Snapshot.In(model.Attached) {
		lost := out.Firewall.Flushed || slices.Contains(out.Firewall.Lost, rec.Owner())
		if lost && !rec.RulesLost && t.Driver.HasRules(rec) {
			rec.RulesLost, rec.RetryAt = true, 0
			t.Tolerate("cannot note that rules are lost", t.Store.Put(rec))
		}
		if rec.RulesLost && (t.Thorough || rec.RetryAt <= ledger.Now()) {
			out.due = append(out.due, rec)
		}
	}
	return len(out.due) > 0
}

// restoreDriverRules goes oldest first, as the ADDs did.
func (h *Host) restoreDriverRules(ctx context.Context, out *Outcome) {
	restored := false
	for _, rec := range slices.Backward(out.due) {
		if ctx.Err() != nil {
			return
		}
		tried, err := h.restoreRulesOf(ctx, rec)
		h.Tolerate("cannot reconcile the host", err)
		restored, out.restoreErr = restored || tried, errors.Join(out.restoreErr, err)
	}
	if restored { // the newest may no longer come first
		_, err := h.transact(ctx, Edit{})
		h.Tolerate("cannot reconcile the host", err)
	}
}

func (h *Host) restoreRulesOf(ctx context.Context, rec *model.Attachment) (tried bool, err error) {
	key := rec.Key()
	if !h.held[key] {
		unlock, err := h.TryLock(key)
		if err != nil {
			return false, nil // the call that is at work on it, or the next
		}
		defer unlock()
	}
	// It may have been deleted or replaced since the host lock was released.
	if now, _ := h.Store.Get(ledger.Ready, key); now == nil || now.Order != rec.Order || now.Sandbox != rec.Sandbox {
		return false, nil
	}
	if err = h.Driver.Restore(ctx, rec); err != nil {
		err = fmt.Errorf("restore a stock plugin's rules for %s: %w", rec, err)
	}
	note := func(rec *model.Attachment) {
		if rec.RulesLost = err != nil; rec.RulesLost {
			rec.RetryAt = ledger.Now() + RetryPause
		}
	}
	note(rec)
	return true, errors.Join(err, h.Annotate(ctx, key, note))
}
