package duty

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/pace"
)

// WatchMounts returns a channel that has a value after a mount has come or gone, as a network
// namespace's does. It watches for as long as the process lasts.
func WatchMounts() (<-chan struct{}, error) {
	fd, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("listen for changes of mounts: %w", err)
	}
	changed := make(chan struct{}, 1)
	go func() {
		defer unix.Close(fd)
		for {
			// The runtime's poller does not wait for this kind of event.
			_, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}}, -1)
			if err == nil {
				pace.Wake(changed)
			} else if !errors.Is(err, unix.EINTR) {
				return // the sweeps find the same, later
			}
		}
	}()
	return changed, nil
}
