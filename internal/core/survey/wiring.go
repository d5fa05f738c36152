package survey

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Wiring is how one address of a container is connected to the host.
type Wiring struct {
	Sandbox model.Sandbox
	// Inside is the container's link, and peer its other end if it is a veth.
	Inside, Peer *model.Link
	// Link is the host's way to the address, or nil if it has none.
	Link *model.Link
}

// address is one of a container's. Containers on separate links may have the same.
type address struct {
	portmap.Owner
	netip.Addr
}

// WiringOf fails if the container's link cannot be found.
func (x *Survey) WiringOf(c Container, addr netip.Addr) (w Wiring, err error) {
	if known, found := x.wirings[address{c.Owner, addr}]; found {
		return known, nil
	}
	if c.Record != nil {
		// The record has the address, so it has this interface.
		iface := c.Record.Interfaces[slices.IndexFunc(c.Record.Interfaces, func(i model.Interface) bool { return model.HasAddr(i.Addrs, addr) })]
		w.Sandbox = c.Record.Sandbox
		if w.Inside, err = sandbox.Find(w.Sandbox, iface.LinkID); w.Inside == nil {
			return w, cmp.Or(err, fmt.Errorf("it has no link %s", iface.Name))
		}
	} else if user, err := x.userOf(addr); err == nil {
		w.Sandbox, w.Inside = user.Sandbox, &user.Link
	} else {
		return w, err
	}
	if peer := LinkAt(w.Inside.Parent); w.Inside.Kind == "veth" && peer != nil && peer.Kind == "veth" && peer.Parent == w.Inside.Index {
		w.Peer = peer
	}
	if link := x.LinkTo(addr); link != nil && w.connects(link) {
		w.Link = link
	}
	x.wirings[address{c.Owner, addr}] = w
	return w, nil
}

// LinkAt returns nil for a link that the host does not have, or no longer.
func LinkAt(index int) *model.Link {
	if index == 0 {
		return nil
	}
	link, _ := rtnl.Host.LinkAt(index)
	return link
}

// connects reports whether what the host sends on link gets to the container without
// leaving the machine.
func (w Wiring) connects(link *model.Link) bool {
	if w.Peer == nil {
		return link.Kind == w.Inside.Kind && link.Parent == w.Inside.Parent && (link.Kind == "macvlan" || link.Kind == "ipvlan")
	}
	if link.Index == w.Peer.Index || link.Index == w.Peer.Master {
		return true
	}
	// A VLAN's gateway is a veth into the bridge, or a vlan link on top of it.
	lower := LinkAt(link.Parent)
	return w.Peer.Master != 0 && link.ParentNS == model.NoNSID && lower != nil && (lower.Master == w.Peer.Master || lower.Index == w.Peer.Master)
}

// LinkTo returns the link on which the host is meant to reach a container, or nil. That
// is the main table's word, from which a VPN's rules may lead the packets away.
func (x *Survey) LinkTo(addr netip.Addr) *model.Link {
	if x.routes == nil {
		x.routes = map[netip.Prefix]*model.Link{}
		routes, _ := hostnet.MainRoutes() // CheckOverlaps reports a failure
		for _, route := range slices.Backward(routes) {
			x.routes[route.To] = route.Link
		}
	}
	for bits := addr.BitLen(); bits > 1; bits-- {
		if link := x.routes[netip.PrefixFrom(addr, bits).Masked()]; link != nil {
			return link
		}
	}
	return hostnet.LinkTo(addr)
}

// RoutedLink returns the link to addr if the host is the container's gateway.
func (x *Survey) RoutedLink(c Container, addr netip.Addr) *model.Link {
	link := x.LinkTo(addr)
	switch {
	case link == nil:
	case c.Record == nil && (link.Kind == "bridge" || strings.HasPrefix(link.Name, "veth")):
		return link
	case c.Record != nil && slices.ContainsFunc(c.Record.Network.Pools, func(p model.Pool) bool { return p.Routed && p.Ranges.Covers(addr) }):
		return link
	}
	return nil
}

// Arrival returns the link on which clients reach one of the host's addresses. For
// any address, or one on a link that leads nowhere, that is the uplink.
func (x *Survey) Arrival(hostIP netip.Addr) string {
	if x.arrivals == nil {
		x.arrivals = map[netip.Addr]string{}
		if uplink, _ := hostnet.Uplink(); uplink != nil { // CheckNetworks reports a failure
			x.arrivals[netip.Addr{}] = uplink.Name
		}
		links, err := net.Interfaces()
		x.Failed("list the host's links", err)
		for _, l := range links {
			if link, _ := rtnl.Host.LinkAt(l.Index); link != nil && link.Kind != "dummy" && l.Flags&net.FlagLoopback == 0 {
				addrs, _ := rtnl.Host.UsableAddrs(link.Index) // it has gone meanwhile
				for _, addr := range addrs {
					x.arrivals[addr.Addr()] = link.Name
				}
			}
		}
	}
	return cmp.Or(x.arrivals[hostIP], x.arrivals[netip.Addr{}])
}

// HostAddress returns the uplink's address in a container's family, or else that of link,
// which leads to the container. It is not valid if neither has one.
func (x *Survey) HostAddress(container netip.Addr, link *model.Link) netip.Addr {
	uplink, _ := rtnl.Host.LinkNamed(x.Arrival(netip.Addr{})) // the host may have none
	return cmp.Or(AddressOn(uplink, container), AddressOn(link, container))
}

// AddressOn returns one that a link of the host's, which may be nil, has in a container's
// family: in its subnet if possible.
func AddressOn(link *model.Link, container netip.Addr) (found netip.Addr) {
	if link == nil {
		return found
	}
	addrs, _ := rtnl.Host.Addrs(link.Index) // it has gone meanwhile
	for _, a := range slices.Backward(addrs) {
		if !a.Usable() || a.Tentative() || a.Addr().Is4() != container.Is4() {
			continue
		}
		found = a.Addr()
		if a.Contains(container) {
			break
		}
	}
	return found
}
