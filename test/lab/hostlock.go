package lab

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"nomad-bridge-cni/pkg/lock"
)

// HostLock is the file that a transaction locks.
const HostLock = StateDir + "/host.lock"

// HoldLock locks a file as the plugin does, so that its calls have to wait.
func (h *Host) HoldLock(path string) (release func()) {
	h.T.Helper()
	held, err := lock.Acquire(h.T.Context(), path)
	h.Must(err)
	return held.Release
}

// AwaitLockWaiter waits until some process waits for a lock.
func (h *Host) AwaitLockWaiter() {
	h.T.Helper()
	h.AwaitLockWaiters(1)
}

// AwaitLockWaiters waits until at least so many do.
func (h *Host) AwaitLockWaiters(count int) {
	h.T.Helper()
	h.Eventually(func() error {
		locks, err := os.ReadFile("/proc/locks")
		if waiters := strings.Count(string(locks), "-> FLOCK"); waiters < count {
			return errors.Join(fmt.Errorf("%d processes wait for a lock, want %d", waiters, count), err)
		}
		return nil
	})
}
