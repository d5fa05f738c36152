// Package helper lets a call end before the kernel has finished with its work.
//
// Whoever deletes a link, or is the last to close a socket through which nftables
// elements were deleted, waits for an RCU grace period although the link or element is
// already gone. Finding stale UDP flows takes a walk of the whole conntrack table. Each
// takes longer than all the rest of a call, so a copy of this program does them, and ends
// a moment after the call.
//
// Nothing depends on that process. The call checks that a link is gone and otherwise
// deletes it itself, and stale flows stay in the ledger until someone has deleted them.
// However late it runs, it spares the next owner of an address: see ledger.Vacated.
package helper

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model/config"
)

// Name is the argv[0] under which this program is to run Main.
const Name = config.PluginName + "-helper"

// Helper is a call's handle on its helper process, which starts when it is first needed.
// With a nil Helper every method does nothing.
type Helper struct {
	store ledger.Store
	tried bool
	// channel is a socket to the process's standard input, or -1.
	channel int
	pid     int
}

// New returns nil if the caller is PID 1. It would inherit the process, and need not
// expect children that it did not start.
func New(store ledger.Store) *Helper {
	if os.Getppid() == 1 {
		return nil
	}
	return &Helper{store: store, channel: -1}
}

// Start reports whether the process has been started, now or earlier.
func (h *Helper) Start() bool {
	if h != nil && !h.tried {
		if h.tried = true; !isZombie(h.store.LastHelper()) {
			h.channel, h.pid = spawn()
		}
	}
	return h != nil && h.channel >= 0
}

// isZombie tells of an init or subreaper that does not collect orphans.
func isZombie(pid int) bool {
	stat, _ := files.ReadRaw("/proc/" + strconv.Itoa(pid) + "/stat")
	return bytes.Contains(stat, []byte(") Z "))
}

// StartForBacklog is Start for a process that the call will not wait for, and that gives
// way to it and to the next call.
func (h *Helper) StartForBacklog() bool {
	if !h.Start() {
		return false
	}
	_ = unix.Setpriority(unix.PRIO_PGRP, h.pid, nice) // the group is the process, with all its threads
	return true
}

// spawn returns a channel of -1 if it fails. The process gets nothing else of ours: no
// environment, process group, working directory or descriptor.
func spawn() (channel, pid int) {
	// Ours close on exec, but the runtime may have leaked some. This needs Linux 5.11.
	if unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) != nil {
		return -1, 0
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, 0
	}
	defer unix.Close(pair[1])
	const closed = ^uintptr(0) // Go's runtime opens /dev/null in their place
	pid, err = syscall.ForkExec("/proc/self/exe", []string{Name}, &syscall.ProcAttr{
		Dir: "/", Env: []string{"GOMAXPROCS=1"}, Files: []uintptr{uintptr(pair[1]), closed, closed}, Sys: &syscall.SysProcAttr{Setpgid: true},
	})
	if err != nil {
		_ = unix.Close(pair[0])
		return -1, 0
	}
	return pair[0], pid
}

// request is a message on the channel. One with no Index carries a descriptor.
type request struct{ Namespace, Index int32 }

func (h *Helper) send(r request, control []byte) error {
	message := binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, uint32(r.Namespace)), uint32(r.Index))
	return unix.Sendmsg(h.channel, message, control, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
}

// DeleteLink returns once a link is gone, without the wait that follows. If the process
// does not get that far, it deletes the link itself.
func (h *Helper) DeleteLink(ns rtnl.Namespace, index int) error {
	if h.Start() && h.awaitDeletion(ns, index) {
		return nil
	}
	return ns.DeleteLink(index)
}

// awaitDeletion looks for the link whenever one of the host's has changed, as the other
// end of a veth will, and when the process has finished or died.
func (h *Helper) awaitDeletion(ns rtnl.Namespace, index int) (gone bool) {
	const patience = time.Second
	events, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return false
	}
	defer unix.Close(events)
	if unix.Bind(events, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK}) != nil || h.send(request{int32(ns), int32(index)}, nil) != nil {
		return false
	}
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		ready := []unix.PollFd{{Fd: int32(events), Events: unix.POLLIN}, {Fd: int32(h.channel), Events: unix.POLLIN}}
		if _, err := unix.Poll(ready, int(patience.Milliseconds())); err != nil && !errors.Is(err, unix.EINTR) {
			return false
		}
		// The kernel answers only when the deletion has let go of its lock.
		if link, err := ns.LinkAt(index); link == nil {
			return err == nil
		}
		var reply [4]byte
		_, _, _ = unix.Recvfrom(events, reply[:], unix.MSG_DONTWAIT)
		size, _, err := unix.Recvfrom(h.channel, reply[:], unix.MSG_DONTWAIT)
		if !errors.Is(err, unix.EAGAIN) && (size < len(reply) || binary.NativeEndian.Uint32(reply[:]) == uint32(index)) {
			return false
		}
	}
	return false
}

// Keep has the process, if it runs, hold a copy of a descriptor until it ends.
func (h *Helper) Keep(fd int) {
	if h != nil && h.channel >= 0 {
		_ = h.send(request{}, unix.UnixRights(fd)) // otherwise the caller waits, as without a helper
	}
}

// Release tells the process that the call has no more for it.
func (h *Helper) Release() {
	if h != nil && h.channel >= 0 {
		_ = unix.Close(h.channel)
		h.channel = -1
	}
}
