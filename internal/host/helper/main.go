package helper

import (
	"encoding/binary"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// gather is how long the process waits for more calls before a walk of the conntrack
// table. Calls come in bursts, and each walk takes a processor from them.
const gather = 20 * time.Millisecond

// nice is the process's priority once no call waits for it.
const nice = 10

// Main is the helper process. It serves requests until its call releases it or dies, and
// then works off the backlog of stale flows.
func Main(store ledger.Store) error {
	for serve(unix.Stdin) {
	}
	// The next call may be running by now, and somebody is waiting for that one.
	_ = unix.Setpriority(unix.PRIO_PGRP, 0, nice) // the group is this process, with all its threads
	return errors.Join(store.WorkOffBacklog(gather, flows.Evict), store.PutLastHelper(os.Getpid()))
}

// serve reports whether more requests may come. A descriptor that one carries stays open.
func serve(channel int) (more bool) {
	var message [8]byte
	size, _, _, _, err := unix.Recvmsg(channel, message[:], make([]byte, unix.CmsgSpace(4)), 0)
	if size != len(message) {
		return errors.Is(err, unix.EINTR)
	}
	if r := (request{int32(binary.NativeEndian.Uint32(message[:])), int32(binary.NativeEndian.Uint32(message[4:]))}); r.Index != 0 {
		// The call sees for itself whether the link is gone, and has usually ended by now.
		_ = rtnl.Namespace(r.Namespace).DeleteLink(int(r.Index))
		_ = unix.Send(channel, message[4:], unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}
	return true
}
