package lab

import (
	"errors"
	"os"
	"strings"
	"syscall"
)

// HostLock is the file that a transaction locks.
const HostLock = StateDir + "/host.lock"

// HoldLock locks a file as the plugin does, so that its calls have to wait.
func (h *Host) HoldLock(path string) (release func()) {
	h.T.Helper()
	file, err := os.Open(path)
	h.Must(err)
	h.Must(syscall.Flock(int(file.Fd()), syscall.LOCK_EX))
	return func() { h.Must(file.Close()) }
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
