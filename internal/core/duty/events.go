package duty

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
)

// Changes is what the kernel has told of.
type Changes struct {
	// Generation is that of the latest nftables transaction that may bear on our
	// tables, or 0.
	Generation uint32
	// Links has the indexes of links that have changed, have got or lost an address, or have lost a route.
	Links map[int]bool
	// Filters has the indexes of links that have lost a tc filter, or a qdisc that holds such.
	Filters map[int]bool
	// Addrs means that the host's addresses or default routes have changed.
	Addrs bool
	// LocalAddrs means that an address has begun or ceased to be the host's own.
	LocalAddrs bool
	// Routing means that a route is gone that has our protocol number, or that a routing rule has come or gone.
	Routing bool
	// Sysctls means that a sysctl such as forwarding has changed.
	Sysctls bool
	// Namespaces has the IDs of network namespaces that have ended.
	Namespaces map[model.NSID]bool
	// Lost means that the kernel has dropped events, so anything may have changed.
	Lost bool
}

// Add adds later changes.
func (c *Changes) Add(later Changes) {
	if later.Generation != 0 {
		c.Generation = later.Generation
	}
	c.Sysctls = c.Sysctls || later.Sysctls
	c.Lost = c.Lost || later.Lost
	c.Addrs = c.Addrs || later.Addrs
	c.Routing = c.Routing || later.Routing
	c.LocalAddrs = c.LocalAddrs || later.LocalAddrs
	c.Links = union(c.Links, later.Links)
	c.Filters = union(c.Filters, later.Filters)
	c.Namespaces = union(c.Namespaces, later.Namespaces)
}

func union[K comparable](set, more map[K]bool) map[K]bool {
	if set == nil {
		return more
	}
	maps.Copy(set, more)
	return set
}

// Watcher collects changes until they are taken.
type Watcher struct {
	// Ready has a value when there may be changes to take.
	Ready chan struct{}
	// LocalAddrs has a value when the host may have gained or lost an address. It is for a
	// second reader, which does not take the changes.
	LocalAddrs chan struct{}
	// Failed gets the reason why no more will be heard.
	Failed chan error

	mu      sync.Mutex
	changes Changes
}

// Watch listens until ctx ends. A kernel without nftables has no such events to miss.
func Watch(ctx context.Context) (*Watcher, error) {
	w := &Watcher{Ready: make(chan struct{}, 1), LocalAddrs: make(chan struct{}, 1), Failed: make(chan error, 2)}
	err := w.listen(ctx, unix.NETLINK_ROUTE, linkChanges, lostAnything,
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE,
		unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF, unix.RTNLGRP_NSID,
		unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_TC)
	if err != nil {
		return nil, fmt.Errorf("listen for changes of links: %w", err)
	}
	err = w.listen(ctx, unix.NETLINK_NETFILTER, new(transaction).changes, lostTransactions, unix.NFNLGRP_NFTABLES)
	if err != nil && !nft.Absent(err) {
		return nil, fmt.Errorf("listen for changes of rules: %w", err)
	}
	return w, nil
}

// AwaitFailure is a Duty that fails as soon as no more will be heard.
func (w *Watcher) AwaitFailure(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-w.Failed:
		return err
	}
}

// Take returns the changes since the last time.
func (w *Watcher) Take() (changes Changes) {
	w.mu.Lock()
	defer w.mu.Unlock()
	changes = w.changes
	w.changes = Changes{}
	return changes
}

func (w *Watcher) add(changes Changes) {
	w.mu.Lock()
	w.changes.Add(changes)
	w.mu.Unlock()
	pace.Wake(w.Ready)
	if changes.LocalAddrs || changes.Lost {
		pace.Wake(w.LocalAddrs)
	}
}

// decoder returns what a message tells of, and whether that is of interest.
type decoder func(syscall.NetlinkMessage) (Changes, bool)

func lostAnything() Changes { return Changes{Lost: true} }

// listen subscribes to groups of events, and collects what they tell until ctx ends. loss returns what
// may have changed when some are dropped.
func (w *Watcher) listen(ctx context.Context, protocol int, decode decoder, loss func() Changes, groups ...int) error {
	socket, err := nlsock.Subscribe(protocol, groups...)
	if err != nil {
		return err
	}
	// One transaction can bring thousands of events. Past the limit they count as lost.
	if err := socket.SetQueueSize(4 << 20); err != nil {
		socket.Close()
		return err
	}
	heard := func(m syscall.NetlinkMessage) {
		changes, matter := decode(m)
		if matter {
			w.add(changes)
		}
	}
	lost := func() { w.add(loss()) }
	go func() {
		err := socket.Listen(ctx, heard, lost)
		w.Failed <- fmt.Errorf("receive the kernel's events: %w", err)
	}()
	return nil
}
