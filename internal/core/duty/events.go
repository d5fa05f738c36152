package duty

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
)

// Changes is what the kernel has told of.
type Changes struct {
	// Generation is that of the latest nftables transaction in a table that bears on
	// ours, or 0.
	Generation uint32
	// Links has the indexes of links that have changed, have got or lost an address, or have lost a route.
	Links map[int]bool
	// Addrs means that the host's addresses or default routes have changed.
	Addrs bool
	// LocalAddrs means that an address has begun or ceased to be the host's own.
	LocalAddrs bool
	// Routing means that a routing rule is gone, or a route that has our protocol number.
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
	err := w.listen(ctx, unix.NETLINK_ROUTE, linkChanges,
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE,
		unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF, unix.RTNLGRP_NSID, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return nil, fmt.Errorf("listen for changes of links: %w", err)
	}
	if err := w.listen(ctx, unix.NETLINK_NETFILTER, new(transaction).changes, unix.NFNLGRP_NFTABLES); err != nil && !nft.Absent(err) {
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

func (w *Watcher) listen(ctx context.Context, protocol int, decode decoder, groups ...int) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	// One transaction can bring thousands of events. Past the limit they count as lost.
	const queue = 4 << 20
	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queue)
	if err != nil { // as in a user namespace
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queue)
	}
	err = errors.Join(err, unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err == nil {
		go w.receive(socket, decode)
	}
	return err
}

func (w *Watcher) receive(socket *os.File, decode decoder) {
	// After an overflow the kernel drops events in silence until the queue is empty, so
	// the loss is reported again then.
	raw, err := socket.SyscallConn()
	datagram := make([]byte, 64<<10)
	overflowed := false
	var readErr error
	if err == nil {
		err = raw.Read(func(fd uintptr) (done bool) {
			for {
				size, err := unix.Read(int(fd), datagram)
				switch {
				case errors.Is(err, unix.EAGAIN):
					if overflowed {
						w.add(Changes{Lost: true})
					}
					overflowed = false
					return false
				case errors.Is(err, unix.ENOBUFS):
					overflowed = true
					w.add(Changes{Lost: true})
				case err == nil:
					w.decodeAll(datagram[:size], decode)
				case !errors.Is(err, unix.EINTR):
					readErr = err
					return true
				}
			}
		})
	}
	w.Failed <- fmt.Errorf("receive the kernel's events: %w", errors.Join(err, readErr))
}

func (w *Watcher) decodeAll(datagram []byte, decode decoder) {
	messages, err := syscall.ParseNetlinkMessage(datagram)
	if err != nil {
		w.add(Changes{Lost: true})
	}
	for _, m := range messages {
		if changes, matter := decode(m); matter {
			w.add(changes)
		}
	}
}

// attribute returns the value of one that follows a header of that size, or nil.
func attribute(m syscall.NetlinkMessage, header int, kind uint16) []byte {
	attrs, _ := nl.ParseRouteAttr(m.Data[min(header, len(m.Data)):]) // none, if they are malformed
	for _, attr := range attrs {
		if attr.Attr.Type == kind {
			return attr.Value
		}
	}
	return nil
}
