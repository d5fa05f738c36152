package duty

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Mounts signals changed whenever a mount comes or goes, as a network namespace's does,
// for as long as the process lasts.
func Mounts(changed chan<- struct{}) error {
	fd, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("listen for changes of mounts: %w", err)
	}
	go func() {
		defer unix.Close(fd)
		for {
			// The runtime's poller does not wait for this kind of event.
			if _, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}}, -1); err == nil {
				wake(changed)
			} else if !errors.Is(err, unix.EINTR) {
				return // the sweeps find the same, later
			}
		}
	}()
	return nil
}
