package detach

import (
	"context"
	"errors"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/lock"
)

// Evict tears down an attachment that has had no DEL, unless a call is at work on it or has
// replaced it since the proof was made.
func Evict(ctx context.Context, h *reconcile.Host, proof liveness.Proof) error {
	rec := proof.Record()
	if rec == nil {
		return errors.New("no attachment is evicted without proof that its container is gone")
	}
	// Others take the lock for a moment just to see whether it is free, so one try is not enough.
	const moment = 50 * time.Millisecond
	waiting, cancel := context.WithTimeout(ctx, moment)
	defer cancel()
	unlock, err := h.Lock(waiting, rec.Key())
	if errors.Is(err, lock.ErrHeld) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unlock()
	now, _, err := ReapAndLoad(h, rec.Key())
	asJudged := now != nil && now.Order == rec.Order && now.Sandbox == rec.Sandbox
	if !asJudged {
		return err
	}
	return reclaim(ctx, h, now, "it got no DEL")
}

// reclaim is Teardown for an attachment that is not the call's own.
func reclaim(ctx context.Context, h *reconcile.Host, rec *model.Attachment, why string) error {
	start := time.Now()
	err := Teardown(ctx, h, rec, "")
	h.History.Reclaimed(rec, why, start, err)
	return err
}
