package nlsock

import (
	"context"
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// SetQueueSize asks for room for that many bytes of unread events.
func (s *Socket) SetQueueSize(size int) error { return SetReceiveQueue(s.fd, size) }

// Listen hands each event of a subscribed socket to heard, and calls lost whenever some have been
// missed. It is for a long-running process, and holds no thread while it waits. It returns once
// ctx ends or the socket fails, and closes the socket.
func (s *Socket) Listen(ctx context.Context, heard func(syscall.NetlinkMessage), lost func()) error {
	if err := unix.SetNonblock(s.fd, true); err != nil {
		s.Close()
		return err
	}
	file := os.NewFile(uintptr(s.fd), "netlink")
	defer file.Close()
	stop := context.AfterFunc(ctx, func() { _ = file.Close() })
	defer stop()
	poller, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var readErr error
	err = poller.Read(func(uintptr) (done bool) {
		readErr = s.drain(heard, lost)
		return readErr != nil
	})
	return errors.Join(err, readErr)
}

// drain reads events until the queue is empty.
func (s *Socket) drain(heard func(syscall.NetlinkMessage), lost func()) error {
	overflowed := false
	for {
		messages, err := s.Read()
		switch {
		case err == nil:
			for _, message := range messages {
				heard(message)
			}
		case errors.Is(err, unix.EAGAIN):
			// After an overflow the kernel drops events in silence until the queue is empty.
			if overflowed {
				lost()
			}
			return nil
		case errors.Is(err, unix.ENOBUFS):
			overflowed = true
			lost()
		case errors.Is(err, unix.EMSGSIZE), errors.Is(err, unix.EINVAL): // too large, or malformed
			lost()
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
}
