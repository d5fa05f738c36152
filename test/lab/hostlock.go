package lab

import (
	"errors"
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
	h.Eventually(func() error {
		if locks, err := os.ReadFile("/proc/locks"); !strings.Contains(string(locks), "-> FLOCK") {
			return errors.Join(errors.New("nobody waits for a lock"), err)
		}
		return nil
	})
}
