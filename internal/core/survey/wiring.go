package survey

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Wiring is how one address of a container is connected to the host.
type Wiring struct {
	Sandbox model.Sandbox
	// Inside is the container's link, and Peer its other end if it is a veth.
	Inside, Peer *model.Link
	// Link is the host's way to the address, or nil if it has none.
	Link *model.Link
}

// address is an address with its container, since containers on separate links may have the same one.
type address struct {
	portmap.Owner
	netip.Addr
}

// WiringOf fails if the container's link cannot be found.
func (x *Survey) WiringOf(c Container, addr netip.Addr) (Wiring, error) {
	key := address{c.Owner, addr}
	if known, found := x.wirings[key]; found {
		return known, nil
	}
	w, err := x.findInside(c, addr)
	if err != nil {
		return w, err
	}
	w.Peer = vethPeerOf(w.Inside)
	if link := x.LinkTo(addr); link != nil && w.connects(link) {
		w.Link = link
	}
	x.wirings[key] = w
	return w, nil
}

// findInside returns the part of the wiring that is in the container.
func (x *Survey) findInside(c Container, addr netip.Addr) (Wiring, error) {
	if c.Record == nil {
		user, err := x.userOf(addr)
		if err != nil {
			return Wiring{}, err
		}
		return Wiring{Sandbox: user.Sandbox, Inside: &user.Link}, nil
	}
	// The address comes from the record, so one of its interfaces has it.
	at := slices.IndexFunc(c.Record.Interfaces, func(i model.Interface) bool { return model.HasAddr(i.Addrs, addr) })
	iface := c.Record.Interfaces[at]
	inside, err := sandbox.Find(c.Record.Sandbox, iface.LinkID)
	w := Wiring{Sandbox: c.Record.Sandbox, Inside: inside}
	if inside == nil {
		return w, cmp.Or(err, fmt.Errorf("it has no link %s", iface.Name))
	}
	return w, nil
}

// vethPeerOf returns the host's end of a container's link, or nil if that is no veth to the host.
func vethPeerOf(inside *model.Link) *model.Link {
	if inside.Kind != "veth" {
		return nil
	}
	peer := LinkAt(inside.Parent)
	if peer == nil || peer.Kind != "veth" || peer.Parent != inside.Index {
		return nil
	}
	return peer
}

// connects reports whether what the host sends on link gets to the container without
// leaving the machine.
func (w Wiring) connects(link *model.Link) bool {
	if w.Peer == nil {
		isSibling := link.Kind == w.Inside.Kind && link.Parent == w.Inside.Parent
		return isSibling && (link.Kind == "macvlan" || link.Kind == "ipvlan")
	}
	bridge := w.Peer.Master
	if link.Index == w.Peer.Index || link.Index == bridge {
		return true
	}
	if bridge == 0 || link.ParentNS != model.NoNSID {
		return false
	}
	// A VLAN's gateway is a veth into the bridge, or a vlan link on top of it.
	lower := LinkAt(link.Parent)
	return lower != nil && (lower.Master == bridge || lower.Index == bridge)
}

// LinkTo returns the link on which the host is meant to reach a container, or nil. It
// reads only the main routing table. A VPN's routing rules may send the packets elsewhere.
func (x *Survey) LinkTo(addr netip.Addr) *model.Link {
	if x.routes == nil {
		x.routes = map[netip.Prefix]*model.Link{}
		routes, _ := hostnet.MainRoutes() // The check for overlapping subnets reports a failure.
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

// RoutedLink returns the link to addr if the host is the container's gateway, and otherwise nil.
func (x *Survey) RoutedLink(c Container, addr netip.Addr) *model.Link {
	link := x.LinkTo(addr)
	if link == nil {
		return nil
	}
	// Without a record, the kind of link has to tell: the stock bridge and ptp plugins route.
	routed := link.Kind == "bridge" || strings.HasPrefix(link.Name, "veth")
	if c.Record != nil {
		routed = slices.ContainsFunc(c.Record.Network.Pools, func(p model.Pool) bool { return p.Routed && p.Ranges.Covers(addr) })
	}
	if !routed {
		return nil
	}
	return link
}
