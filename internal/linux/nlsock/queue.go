package nlsock

import (
	"errors"

	"golang.org/x/sys/unix"
)

// SetReceiveQueue asks for room for that many unread bytes, on a socket of any kind.
func SetReceiveQueue(fd, size int) error {
	return setQueue(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, size)
}

// SetSendQueue is the same for what has not left the host yet.
func SetSendQueue(fd, size int) error { return setQueue(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, size) }

func setQueue(fd, forced, limited, size int) error {
	err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size)
	if errors.Is(err, unix.EPERM) { // in a user namespace, where net.core.rmem_max and wmem_max are the limits
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, limited, size)
	}
	return err
}
