package reconcile

import (
	"context"
	"errors"
	"fmt"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/lock"
)

// Lock waits for the attachment's lock. After an error, unlock does nothing.
func (h *Host) Lock(ctx context.Context, key model.Key) (unlock func(), err error) {
	if err := h.Store.Create(); err != nil {
		return func() {}, err
	}
	held, err := h.acquire(ctx, h.Store.AttachmentLock(key), "the attachment's lock")
	return h.hold(key, held), err
}

// TryLock is Lock without the wait. If a call is at work on the attachment, the
// error wraps lock.ErrHeld.
func (h *Host) TryLock(key model.Key) (unlock func(), err error) {
	held, err := lock.Try(h.Store.AttachmentLock(key))
	return h.hold(key, held), err
}

// hold notes that this process has an attachment's lock, which is nil if it could not be taken.
func (h *Host) hold(key model.Key, held *lock.Lock) (unlock func()) {
	if held == nil {
		return func() {}
	}
	h.held[key] = true
	return func() {
		delete(h.held, key)
		held.Remove()
	}
}

// LockNetwork waits for the lock over a network's host-side links.
func (h *Host) LockNetwork(ctx context.Context, name string) (*lock.Lock, error) {
	return h.acquire(ctx, h.Store.NetworkLock(name), "the network's lock")
}

// LockChecks waits until no other CHECK is repairing the host.
func (h *Host) LockChecks(ctx context.Context) (*lock.Lock, error) {
	return h.acquire(ctx, h.Store.CheckLock(), "another CHECK's repair")
}

// AwaitTransaction returns once the transaction that is under way has ended, or seems to hang.
func (h *Host) AwaitTransaction(ctx context.Context) {
	const patience = 3 * time.Second // a scrape of the metrics has 8 s for this wait and two comparisons
	if !ledger.Held(h.Store.HostLock()) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	held, err := lock.Acquire(ctx, h.Store.HostLock())
	if err == nil {
		held.Release()
	}
}

// LockWait returns the context for waiting for a lock, which lockTimeout bounds.
func (h *Host) LockWait(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, h.options.LockTimeout)
}

// acquire waits for the lock at path. what names it in the error for a wait that runs out.
func (h *Host) acquire(ctx context.Context, path, what string) (*lock.Lock, error) {
	// A lock is nearly always free, and setting a timer wakes another thread.
	held, err := lock.Try(path)
	if !errors.Is(err, lock.ErrHeld) {
		return held, cnierr.IO.Wrap(err)
	}
	ctx, cancel := h.LockWait(ctx)
	defer cancel()
	start := time.Now()
	held, err = lock.Acquire(ctx, path)
	if errors.Is(err, lock.ErrHeld) {
		return nil, fmt.Errorf("gave up on %s after %s: %w; try again, or raise lockTimeout",
			what, time.Since(start).Round(time.Millisecond), err)
	}
	return held, cnierr.IO.Wrap(err)
}
