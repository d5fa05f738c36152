package hostnet

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Ours reports whether this plugin created the bridge. The MAC tells, because
// unlike any other mark it is set in the request that creates the link.
func Ours(d *model.Link) bool { return d.MAC == StableMAC(d.Name) }

// BridgesWithin returns the bridges whose own subnet is subnet or a part of it.
func BridgesWithin(subnet netip.Prefix) (bridges []*model.Link, err error) {
	addrs, err := rtnl.Host.Addrs(0)
	for _, a := range addrs {
		if subnet.Contains(a.Addr()) && a.Bits() >= subnet.Bits() {
			if link, _ := rtnl.Host.LinkAt(a.Link); link != nil && link.Kind == "bridge" {
				bridges = append(bridges, link)
			}
		}
	}
	return bridges, err
}

// Addrs returns all of the host's own addresses.
func Addrs() (addrs []netip.Addr, err error) {
	all, err := rtnl.Host.Addrs(0)
	for _, a := range all {
		addrs = append(addrs, a.Addr())
	}
	return addrs, err
}

// IsLocal reports whether addr is one of the host's own.
func IsLocal(addr netip.Addr) bool {
	routes, err := netlink.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// ForgetNeighbours drops what the host remembers of the addresses' previous owners.
func ForgetNeighbours(linkName string, addrs []netip.Prefix) {
	link, _ := rtnl.Host.LinkNamed(linkName)
	if link == nil {
		return
	}
	for _, addr := range addrs {
		// It fails only when there is nothing to forget.
		_ = rtnl.DeleteNeighbour(link.Index, addr.Addr())
	}
}

// AwaitLinkLocal waits briefly until a host link can solicit IPv6 neighbours for
// forwarded packets, which takes a link-local address. The kernel assigns it up
// to a second after a bridge gains its first port.
func AwaitLinkLocal(ctx context.Context, name string) error {
	err := pace.Poll(ctx, 3*time.Second, func() (bool, error) {
		link, err := rtnl.Host.LinkNamed(name)
		if link == nil {
			return true, err
		}
		addrs, err := rtnl.Host.Addrs(link.Index)
		return slices.ContainsFunc(addrs, func(a rtnl.Addr) bool {
			return a.Addr().Is6() && a.Addr().IsLinkLocalUnicast() && !a.Tentative()
		}), err
	})
	if errors.Is(err, pace.ErrExpired) {
		err = fmt.Errorf("%s has no link-local IPv6 address, so forwarded IPv6 cannot reach it", name)
	}
	return err
}
