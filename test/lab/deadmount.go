package lab

import (
	"encoding/binary"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// DeadMount mounts a file system on dir whose server has stopped answering, as an
// unreachable NFS server has. Whatever touches it waits until it is killed. waiting
// reports whether something does so now.
//
// It needs FUSE, and skips the test without it.
func (h *Host) DeadMount(dir string) (waiting func() bool) {
	h.T.Helper()
	if os.Getenv("LAB_VM") != "" {
		h.Sh("modprobe fuse") // the guest has no device node until then
	}
	server, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	h.Need("FUSE", err)
	h.T.Cleanup(func() { _ = unix.Close(server) })
	h.Must(os.MkdirAll(dir, 0o755))
	h.Need("FUSE", unix.Mount("dead", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server)))

	// Only FUSE_INIT is read and answered. A request that the server has read can
	// no longer be interrupted, even by SIGKILL.
	request := make([]byte, 1<<17)
	_, err = unix.Read(server, request)
	h.Must(err)
	reply, err := binary.Append(nil, binary.NativeEndian, struct {
		Length, Error uint32
		RequestID     [8]byte
		Major, Minor  uint32
	}{Length: 24, RequestID: [8]byte(request[8:16]), Major: 7, Minor: 12})
	h.Must(err)
	_, err = unix.Write(server, reply)
	h.Must(err)

	return func() bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(server), Events: unix.POLLIN}}, 0)
		return ready > 0
	}
}
