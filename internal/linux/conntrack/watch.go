package conntrack

import (
	"errors"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Watch lets the slow walk of the table run before the rules change, beside
// other work. Flows that begin after the walk has passed are reported as events,
// so none escapes. Where events are off or lost, List walks the table itself.
type Watch struct {
	scope  Filter
	walk   sync.WaitGroup
	events int // the socket, or -1
	flows  []Flow
	err    error
}

// StartWatch begins to collect the flows in scope. End it with Close.
func StartWatch(scope Filter) *Watch {
	w := &Watch{scope: scope, events: -1}
	if scope.empty() {
		return w
	}
	w.walk.Go(func() {
		if setting := sysctl("nf_conntrack_events"); setting == "" || setting == "0" {
			return
		}
		if w.events, w.err = subscribe(); w.err == nil {
			w.flows, w.err = scope.List()
		}
	})
	return w
}

func subscribe() (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return -1, err
	}
	// A smaller buffer only makes the second walk more likely.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 2<<20)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_CONNTRACK_NEW - 1)}); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// Evict deletes the flows for which stale is true. Call it after the rules have changed.
func (w *Watch) Evict(stale func(Flow) bool) error {
	flows, err := w.List()
	return errors.Join(err, DeleteFlows(flows, stale))
}

// List returns the flows in scope. It may be called again, and then adds those that have
// begun since.
func (w *Watch) List() ([]Flow, error) {
	w.walk.Wait()
	if w.events < 0 || w.err != nil {
		return w.scope.List()
	}
	whole := w.drain()
	if !whole {
		return w.scope.List()
	}
	return w.flows, nil
}

// drain reads the queued events, and reports whether that was all of them.
func (w *Watch) drain() bool {
	const limit = 20000 // new flows may arrive as fast as we read
	buffer := make([]byte, 16<<10)
	for range limit {
		n, err := unix.Read(w.events, buffer)
		if err != nil {
			return errors.Is(err, unix.EAGAIN)
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return false
		}
		for _, message := range messages {
			w.flows = w.scope.collect(w.flows, message.Data)
		}
	}
	return false
}

// Close ends the watch.
func (w *Watch) Close() {
	w.walk.Wait()
	if w.events >= 0 {
		_ = unix.Close(w.events)
		w.events = -1
	}
}
