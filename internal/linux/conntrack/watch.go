package conntrack

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/sysctl"
)

// Watch lets the slow walk of the table run beside other work, before its result is needed.
// The kernel reports the flows that begin after the walk has passed as events, so none escapes.
// Where events are off or have been lost, List walks the table itself.
//
// It serves the calls that must have deleted their stale flows when they return. If they walked
// the table only after changing the rules, an ADD with UDP ports would take a quarter longer.
type Watch struct {
	filter Filter
	// walk ends when the fields below have been set.
	walk sync.WaitGroup
	// events is nil if the watch is not listening.
	events *nlsock.Socket
	flows  []Connection
	err    error
}

// StartWatch begins to collect the flows that the filter selects. End it with Close.
func StartWatch(filter Filter) *Watch {
	w := &Watch{filter: filter}
	if !filter.empty() {
		w.walk.Go(w.subscribeAndWalk)
	}
	return w
}

func (w *Watch) subscribeAndWalk() {
	setting, _ := sysctl.Key("net/netfilter/nf_conntrack_events").Get()
	if setting == "" || setting == "0" {
		return
	}
	w.events, w.err = nlsock.Subscribe(unix.NETLINK_NETFILTER, unix.NFNLGRP_CONNTRACK_NEW)
	if w.err != nil {
		return
	}
	// If this fails, events are only more likely to be lost, and List then walks the table again.
	_ = w.events.SetQueueSize(2 << 20)
	w.flows, w.err = w.filter.List()
}

// List returns the flows that the filter selects. It may be called again, and then adds those
// that have begun since.
func (w *Watch) List() ([]Connection, error) {
	w.walk.Wait()
	if w.events != nil && w.err == nil {
		w.err = w.readEvents()
	}
	if w.events == nil || w.err != nil {
		return w.filter.List()
	}
	return w.flows, nil
}

// readEvents adds the flows of the queued events. It fails unless it has seen all of them.
func (w *Watch) readEvents() error {
	const limit = 20000 // new flows may arrive as fast as we read
	for range limit {
		messages, err := w.events.Read()
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
		for _, message := range messages {
			w.flows = collect(w.flows, message.Data, w.filter.selects)
		}
	}
	return unix.ENOBUFS
}

// Close ends the watch.
func (w *Watch) Close() {
	w.walk.Wait()
	if w.events != nil {
		w.events.Close()
		w.events = nil
	}
}
