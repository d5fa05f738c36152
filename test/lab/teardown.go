package lab

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// markers are links that show when a namespace has been destroyed. The kernel does
// that in the background, and in steps: the namespace's ID goes well before its
// links do, and macvlan leaves nothing on the host to watch. So a namespace gets a
// veth just before it ends, whose peer goes in the same batch as all its other links.
type markers struct {
	once sync.Once
	// handle is all that holds the namespace of the peers, so that neither a
	// snapshot nor the plugin comes across them.
	handle *netlink.Handle
	err    error
	count  atomic.Uint32
}

func (m *markers) open() error {
	m.once.Do(func() {
		// The thread returns to its own namespace afterwards.
		m.err = ns.WithNetNSPath("/proc/thread-self/ns/net", func(ns.NetNS) (err error) {
			if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
				m.handle, err = netlink.NewHandle(unix.NETLINK_ROUTE)
			}
			return err
		})
	})
	return m.err
}

// WatchTeardown returns a function that waits until the namespace's links are gone.
// Call it while the namespace still has its path.
func (n *Netns) WatchTeardown() (await func()) {
	n.h.T.Helper()
	m := &n.h.markers
	n.h.Must(m.open())
	file, err := os.Open(n.File)
	n.h.Must(err)
	marker := netlink.NewVeth(netlink.NewLinkAttrs())
	marker.Name = fmt.Sprint("marker", m.count.Add(1))
	marker.PeerName, marker.PeerNamespace = marker.Name, netlink.NsFd(file.Fd())
	n.h.Must(errors.Join(m.handle.LinkAdd(marker), file.Close()))
	destroyed := func() error {
		// Unlike a query, a change waits for the lock that the kernel holds until
		// the whole batch is removed.
		if err := m.handle.LinkSetDown(marker); !errors.Is(err, unix.ENODEV) {
			return errors.Join(fmt.Errorf("the namespace of %s is still alive", n.Name), err)
		}
		return nil
	}
	return func() {
		n.h.T.Helper()
		n.h.Eventually(destroyed)
	}
}
