package integration

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// filesOpened returns the names of the files in dir that anyone opens during f.
func filesOpened(h *lab.Host, dir string, f func()) map[string]bool {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	h.Must(err)
	defer func() { _ = unix.Close(fd) }()
	_, err = unix.InotifyAddWatch(fd, dir, unix.IN_OPEN)
	h.Must(err)
	f()
	names, buffer := map[string]bool{}, make([]byte, 1<<20)
	size, err := unix.Read(fd, buffer)
	if errors.Is(err, unix.EAGAIN) {
		return names
	}
	h.Must(err)
	for events := buffer[:size]; len(events) > 0; {
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[unix.SizeofInotifyEvent-4:])
		names[unix.ByteSliceToString(events[unix.SizeofInotifyEvent:end])], events = true, events[end:]
	}
	return names
}
