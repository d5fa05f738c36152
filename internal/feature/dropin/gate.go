package dropin

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/pkg/lock"
)

// The gate keeps steps and a hand-over apart. It is a lock that the steps share, and that a hand-over
// takes alone. flock would let a stream of steps keep the hand-over waiting for ever, so everyone first
// passes a second lock, the queue, which a waiting hand-over holds. Both locks are on directories,
// and so need no free space.

// enter waits until no hand-over is under way, and keeps one from starting. If a hand-over has
// removed the link through which we were called, the error is attach.ErrNotOurs.
func (s step) enter(ctx context.Context, h *reconcile.Host) (leave func(), err error) {
	leave, err = lockGate(ctx, h, unix.LOCK_SH)
	if errors.Is(err, lock.ErrHeld) {
		return nil, err
	}
	if err != nil {
		// The ledger's directory cannot be used. The step either fails on that by itself, or can do without.
		return func() {}, nil //nolint:nilerr // see above
	}
	if s.linkIsGone() {
		leave()
		return nil, attach.ErrNotOurs
	}
	return leave, nil
}

// linkIsGone reports whether the link of this call no longer exists. A bare name does not say where
// the link is.
func (s step) linkIsGone() bool {
	_, err := os.Lstat(s.link)
	return errors.Is(err, fs.ErrNotExist) && strings.Contains(s.link, "/")
}

// lockGate takes the gate. how is LOCK_SH for a step, and LOCK_EX for a hand-over.
func lockGate(ctx context.Context, h *reconcile.Host, how int) (unlock func(), err error) {
	if err := h.Store.Create(); err != nil {
		return nil, err
	}
	ctx, cancel := h.LockWait(ctx)
	defer cancel()
	leaveQueue, err := lockDir(ctx, h.Store.LockDir(), how)
	if err != nil {
		return nil, err
	}
	defer leaveQueue()
	return lockDir(ctx, h.Store.Dir, how)
}

func lockDir(ctx context.Context, path string, how int) (unlock func(), err error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	const patience = time.Hour // ctx ends sooner.
	err = pace.Poll(ctx, patience, func() (locked bool, _ error) {
		err := unix.Flock(int(dir.Fd()), how|unix.LOCK_NB)
		return err == nil, nil
	})
	if err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("gave up on the drop-in's lock: %w; try again, or raise lockTimeout", lock.ErrHeld)
	}
	return func() { _ = dir.Close() }, nil
}
