package helper

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ledger"
)

// gather is how long the process waits for more calls before a walk of the conntrack
// table. Calls come in bursts, and each walk takes a processor from them.
const gather = 20 * time.Millisecond

// nice is the process's priority once no call waits for it.
const nice = 10

// Main is the helper process. It serves requests until its call releases it or dies, and
// then works off the backlog of stale flows.
func Main(store ledger.Store) error {
	for more := true; more; {
		more = serve(unix.Stdin)
	}
	// The next call may be running by now, and somebody is waiting for that one.
	_ = unix.Setpriority(unix.PRIO_PGRP, 0, nice) // the group is this process, with all its threads
	err := store.WorkOffBacklog(gather, flows.Evict)
	return errors.Join(err, store.PutLastHelper(os.Getpid()))
}

// serve carries out one request, and reports whether more may come. A descriptor that the
// request carries stays open until the process ends.
func serve(channel int) (more bool) {
	var message [requestSize]byte
	size, _, _, _, err := unix.Recvmsg(channel, message[:], make([]byte, unix.CmsgSpace(4)), 0)
	if size != len(message) {
		return errors.Is(err, unix.EINTR)
	}
	if r := decodeRequest(message); r.index != 0 {
		// The call sees for itself whether the link is gone, and has usually ended by now.
		_ = r.namespace.DeleteLink(r.index)
		_ = unix.Send(channel, message[:], unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}
	return true
}
