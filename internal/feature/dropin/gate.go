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

// A hand-over excludes all drop-in calls, through a lock that they share and that it
// takes alone. flock would let a stream of calls keep it waiting, so each first passes
// a second lock, which a waiting hand-over holds. Both are on directories, and so need
// no free space.

// enter waits until no hand-over is under way, and keeps one from starting. If one has
// removed the link through which we were called, the error is attach.ErrNotOurs.
func (s Step) enter(ctx context.Context, h *reconcile.Host) (leave func(), err error) {
	if leave, err = lockGate(ctx, h, unix.LOCK_SH); errors.Is(err, lock.ErrHeld) {
		return nil, err
	} else if err != nil {
		return func() {}, nil //nolint:nilerr // the step itself fails on that, or can do without
	}
	if _, err := os.Lstat(s.Path); errors.Is(err, fs.ErrNotExist) && strings.Contains(s.Path, "/") {
		leave()
		return nil, attach.ErrNotOurs
	}
	return leave, nil
}

func lockGate(ctx context.Context, h *reconcile.Host, how int) (unlock func(), err error) {
	if err := h.Store.Create(); err != nil {
		return nil, err
	}
	ctx, cancel := h.LockWait(ctx)
	defer cancel()
	queue, err := lockDir(ctx, h.Store.LockDir(), how)
	if err != nil {
		return nil, err
	}
	defer queue()
	return lockDir(ctx, h.Store.Dir, how)
}

func lockDir(ctx context.Context, path string, how int) (unlock func(), err error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	const patience = time.Hour // ctx ends sooner
	err = pace.Poll(ctx, patience, func() (bool, error) { return unix.Flock(int(dir.Fd()), how|unix.LOCK_NB) == nil, nil })
	if err != nil {
		return nil, errors.Join(fmt.Errorf("gave up on the drop-in's lock: %w; try again, or raise lockTimeout", lock.ErrHeld), dir.Close())
	}
	return func() { _ = dir.Close() }, nil
}
