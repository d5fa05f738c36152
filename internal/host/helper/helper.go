package helper

import (
	"bytes"
	"errors"
	"math"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/nlsock"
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

// New returns nil if the program that has called us is PID 1. That would inherit the helper
// process, and need not expect children that it did not start.
func New(store ledger.Store) *Helper {
	if os.Getppid() == 1 {
		return nil
	}
	return &Helper{store: store, channel: -1}
}

// Start reports whether the process has been started, now or earlier.
func (h *Helper) Start() bool {
	if h == nil {
		return false
	}
	if !h.tried {
		h.tried = true
		if !isZombie(h.store.LastHelper()) {
			h.channel, h.pid = spawn()
		}
	}
	return h.running()
}

func (h *Helper) running() bool { return h != nil && h.channel >= 0 }

// isZombie reports whether a process has ended and has not been collected. If the last helper
// is a zombie, the init or subreaper does not collect orphans, and more would pile up.
func isZombie(pid int) bool {
	stat, _ := files.ReadRaw("/proc/" + strconv.Itoa(pid) + "/stat")
	return bytes.Contains(stat, []byte(") Z "))
}

// StartForBacklog is Start for a process that the call will not wait for, and that gives
// way to it and to the next call.
func (h *Helper) StartForBacklog() bool {
	started := h.Start()
	if !started {
		return false
	}
	_ = unix.Setpriority(unix.PRIO_PGRP, h.pid, nice) // the group is the process, with all its threads
	return true
}

// spawn returns a channel of -1 if it fails. The process gets nothing else of ours: no
// environment, process group, working directory or descriptor.
func spawn() (channel, pid int) {
	// Our descriptors close on exec, but the runtime may have leaked some. This needs Linux 5.11.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return -1, 0
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, 0
	}
	defer unix.Close(pair[1])
	const closed = ^uintptr(0) // Go's runtime opens /dev/null in their place
	pid, err = syscall.ForkExec("/proc/self/exe", []string{Name}, &syscall.ProcAttr{
		Dir:   "/",
		Env:   []string{"GOMAXPROCS=1"},
		Files: []uintptr{uintptr(pair[1]), closed, closed},
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	})
	if err != nil {
		_ = unix.Close(pair[0])
		return -1, 0
	}
	return pair[0], pid
}

func (h *Helper) send(r request, control []byte) error {
	return unix.Sendmsg(h.channel, r.encode(), control, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
}

// DeleteLink returns once a link is gone, without the wait that follows. If the process
// does not get that far, it deletes the link itself.
func (h *Helper) DeleteLink(ns rtnl.Namespace, index int) error {
	started := h.Start()
	if started {
		gone := h.haveDeleted(request{namespace: ns, index: index})
		if gone {
			return nil
		}
	}
	return ns.DeleteLink(index)
}

// haveDeleted asks the process to delete a link, and waits until the link is gone. It looks
// whenever one of the host's links has changed, as the other end of a veth will, and when
// the process has answered or died.
func (h *Helper) haveDeleted(link request) (gone bool) {
	const patience = time.Second
	events, err := nlsock.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK)
	if err != nil {
		return false
	}
	defer events.Close()
	if err := h.send(link, nil); err != nil {
		return false
	}
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		ready := []unix.PollFd{{Fd: int32(events.FD()), Events: unix.POLLIN}, {Fd: int32(h.channel), Events: unix.POLLIN}}
		if _, err := unix.Poll(ready, int(patience.Milliseconds())); err != nil && !errors.Is(err, unix.EINTR) {
			return false
		}
		// The kernel answers only when the deletion has let go of its lock.
		if found, err := link.namespace.LinkAt(link.index); found == nil {
			return err == nil
		}
		_, _ = events.Read() // an event only says when to look
		if h.isDoneWith(link) {
			return false
		}
	}
	return false
}

// isDoneWith takes the process's next answer, if there is one. It reports whether the process
// has died or has answered this request. It may also have answered an earlier one.
func (h *Helper) isDoneWith(r request) bool {
	var answer [requestSize]byte
	size, _, err := unix.Recvfrom(h.channel, answer[:], unix.MSG_DONTWAIT)
	if errors.Is(err, unix.EAGAIN) {
		return false
	}
	return size < requestSize || decodeRequest(answer) == r
}

// Keep has the process, if it runs, hold a copy of a descriptor until it ends.
func (h *Helper) Keep(fd int) {
	if h.running() {
		_ = h.send(request{}, unix.UnixRights(fd)) // otherwise the caller waits, as without a helper
	}
}

// Release tells the process that the call has no more for it.
func (h *Helper) Release() {
	if h.running() {
		_ = unix.Close(h.channel)
		h.channel = -1
	}
}
