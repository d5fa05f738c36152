package overlay

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// tunnel is a network's link, as its Transport has left it. The zero value means that no route can lead through it.
type tunnel struct {
	index int
	// forgetOldPeers removes what the link knows of nodes that no longer use it. It is called once
	// their routes are gone, and may be nil.
	forgetOldPeers func()
}

// ensureLink calls add if the link is missing. It returns nil unless there is now one of these kinds,
// of which the first is the one that add makes.
func ensureLink(r *run, name string, kinds []string, add func() error) *model.Link {
	what := kinds[0] + " " + name
	link, err := rtnl.Host.LinkNamed(name)
	if link == nil && err == nil {
		made := r.change(what+" is missing", add)
		if !made {
			return nil
		}
		link, err = rtnl.Host.LinkNamed(name)
	}
	r.fail(what, err)
	if link != nil && !slices.Contains(kinds, link.Kind) {
		r.fail(what, fmt.Errorf("the name belongs to a %s link; rename that", link.Kind))
		return nil
	}
	return link
}

// bringUp gives a link the settings that every kind of tunnel needs, and reports whether it is up.
func bringUp(r *run, link model.Link, m topology.Membership) (up bool) {
	device := rtnl.Device(link.Index)
	if mtu := ContainerMTU(m.Cluster, m.Self); link.MTU != mtu {
		r.change(fmt.Sprintf("%s has MTU %d, not %d", link.Name, link.MTU, mtu), func() error { return netlink.LinkSetMTU(device, mtu) })
	}
	if m.Serves(model.IPv6) {
		ensureSysctl(r, sysctl.IPv6(link.Name, "accept_dad"), "0")
		ensureSysctl(r, sysctl.IPv6(link.Name, "disable_ipv6"), "0")
	}
	if Encrypts(m.Tunnel) && m.Serves(model.IPv4) {
		// The way back to a peer's own address leads through the tunnel only by the packet's mark.
		ensureSysctl(r, sysctl.IPv4(link.Name, "src_valid_mark"), "1")
	}
	if link.Up {
		return true
	}
	return r.change(link.Name+" is down", func() error { return setUp(device) })
}

var errPortTaken = errors.New("a program or another tunnel has the UDP port; set cluster.port on every node")

// setUp is the moment at which the kernel opens a tunnel's socket.
func setUp(device netlink.Link) error {
	err := netlink.LinkSetUp(device)
	if errors.Is(err, unix.EADDRINUSE) {
		return errPortTaken
	}
	return err
}

func ensureSysctl(r *run, key sysctl.Key, want string) {
	have, _ := key.Get() // a key that cannot be read is written, which reports the fault
	if have != want {
		r.change(string(key)+" is not "+want, func() error { return key.Set(want) })
	}
}
