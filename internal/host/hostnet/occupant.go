package hostnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Occupant is an address that the host relies on, inside a subnet that is meant for
// containers. A route to the containers would cut the host off there.
type Occupant struct {
	Addr netip.Addr
	Link string
	// Router says that Addr is the next hop of a route, and not the host's own.
	Router bool
}

func (o Occupant) String() string {
	if o.Router {
		return fmt.Sprintf("the host's router %s on %s", o.Addr, o.Link)
	}
	return fmt.Sprintf("the host's own address %s on %s", o.Addr, o.Link)
}

// OccupantOf returns what the host has in r's subnet on other links than the pool's,
// or nil. It leaves out other container networks, which have checks of their own.
func OccupantOf(pool model.Pool, r model.Range) (*Occupant, error) {
	addrs, err := rtnl.Host.Addrs(0)
	if err != nil {
		return nil, err
	}
	for _, a := range addrs {
		// An overlay such as flannel gives its device an address of the subnet that no container gets.
		spare := a.IsSingleIP() && (a.Addr() == r.Gateway || a.Addr() == r.Subnet.Addr())
		if !r.Subnet.Contains(a.Addr()) || spare {
			continue
		}
		link, err := rtnl.Host.LinkAt(a.Link)
		if err != nil {
			return nil, err
		}
		if link != nil && link.Name != pool.Link && !servesContainers(link, a.Prefix, r.Subnet) {
			return &Occupant{Addr: a.Addr(), Link: link.Name}, nil
		}
	}
	return routerIn(r.Subnet, pool.Link)
}

// servesContainers reports whether addr on link is the gateway of a container network:
// one of ours, a ptp network, or a bridge that BridgesWithin finds for subnet.
func servesContainers(link *model.Link, addr, subnet netip.Prefix) bool {
	if link.Kind == "bridge" {
		return Ours(link) || addr.Bits() >= subnet.Bits()
	}
	return link.Kind == "veth" && addr.IsSingleIP() && strings.HasPrefix(link.Name, "veth")
}

// routerIn returns a next hop of the main table that lies in subnet, on another link
// than the named one.
func routerIn(subnet netip.Prefix, except string) (*Occupant, error) {
	type hop struct {
		addr netip.Addr
		link int
	}
	var hops []hop
	note := func(gateway net.IP, link int) {
		addr, _ := netip.AddrFromSlice(gateway)
		h := hop{addr.Unmap(), link}
		if subnet.Contains(h.addr) && !slices.Contains(hops, h) {
			hops = append(hops, h)
		}
	}
	family := unix.AF_INET6
	if subnet.Addr().Is4() {
		family = unix.AF_INET
	}
	err := netlink.RouteListFilteredIter(family, &netlink.Route{}, 0, func(route netlink.Route) bool {
		note(route.Gw, route.LinkIndex)
		for _, path := range route.MultiPath {
			note(path.Gw, path.LinkIndex)
		}
		return true
	})
	// A routing daemon may never let a dump finish undisturbed.
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	for _, h := range hops {
		link, err := rtnl.Host.LinkAt(h.link)
		if err != nil {
			return nil, err
		}
		if link != nil && link.Name != except && !Ours(link) {
			return &Occupant{Addr: h.addr, Link: link.Name, Router: true}, nil
		}
	}
	return nil, nil
}

// HasGateway reports whether the host is r's gateway already, on the pool's link or,
// if it has none, on any container's veth.
func HasGateway(pool model.Pool, r model.Range) (bool, error) {
	addrs, err := rtnl.Host.Addrs(0)
	return slices.ContainsFunc(addrs, func(a rtnl.Addr) bool {
		if a.Addr() != r.Gateway {
			return false
		}
		link, _ := rtnl.Host.LinkAt(a.Link) // It fails if the link has gone meanwhile.
		if link == nil {
			return false
		}
		if pool.Link == "" {
			return link.Kind == "veth" && a.IsSingleIP()
		}
		return link.Name == pool.Link && a.Bits() == r.Subnet.Bits()
	}), err
}
