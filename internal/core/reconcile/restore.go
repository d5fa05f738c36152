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

// Some rules can be written only by a stock plugin, which must not run under the host lock. A
// comparison notes in the records whose rules are lost, and they are restored afterwards: by the
// same call, or if that cannot, by the next.

// RetryPause is how long calls leave a delegate alone that has failed at work which was not their own.
const RetryPause = 30 * time.Second

// planRestore notes whose rules are lost, and adds a task for those whose turn it is.
func (c *comparison) planRestore() {
	var due []*model.Attachment
	for _, rec := range c.Snapshot.In(model.Attached) {
		lost := c.Firewall.Flushed || slices.Contains(c.Firewall.Lost, rec.Owner())
		if lost && !rec.RulesLost && c.Driver.HasRules(rec) {
			rec.RulesLost = true
			rec.RetryAt = 0
			c.Tolerate("cannot note that rules are lost", c.Store.Put(rec))
		}
		if rec.RulesLost && (c.Depth == Thorough || rec.RetryAt <= ledger.Now()) {
			due = append(due, rec)
		}
	}
	if len(due) == 0 {
		return
	}
	c.verified = stamp{} // every call looks, until one has seen to them
	if !c.followsUp {
		c.Later = append(c.Later, func(ctx context.Context) model.Report { return c.restoreAll(ctx, due) })
	}
}

// restoreAll goes oldest first, as the ADDs did.
func (h *Host) restoreAll(ctx context.Context, newestFirst []*model.Attachment) (report model.Report) {
	restored := false
	for _, rec := range slices.Backward(newestFirst) {
		if ctx.Err() != nil {
			return report
		}
		tried, err := h.restoreRulesOf(ctx, rec)
		h.Tolerate("cannot reconcile the host", err)
		report.Fail(model.Failure{Area: model.InDelegates}, err)
		restored = restored || tried
	}
	if restored { // the newest container's rules may no longer come first
		h.compareAgain(ctx)
	}
	return report
}

func (h *Host) restoreRulesOf(ctx context.Context, rec *model.Attachment) (tried bool, err error) {
	key := rec.Key()
	if !h.held[key] {
		unlock, err := h.TryLock(key)
		if err != nil {
			return false, nil // that is left to the call that is at work on it, or to the next
		}
		defer unlock()
	}
	// It may have been deleted or replaced since the host lock was released.
	now, _ := h.Store.Get(ledger.Ready, key)
	if now == nil || now.Order != rec.Order || now.Sandbox != rec.Sandbox {
		return false, nil
	}
	if err = h.Driver.Restore(ctx, rec); err != nil {
		err = fmt.Errorf("restore a stock plugin's rules for %s: %w", rec, err)
	}
	note := func(rec *model.Attachment) {
		rec.RulesLost = err != nil
		if rec.RulesLost {
			rec.RetryAt = ledger.Now() + RetryPause
		}
	}
	note(rec)
	return true, errors.Join(err, h.Annotate(ctx, key, note))
}
