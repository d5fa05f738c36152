package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/portmap"
)

// wiring is how one address of a container is connected to the host.
type wiring struct {
	sandbox model.Sandbox
	// inside is the container's link, and peer its other end if it is a veth.
	inside, peer *model.Link
	// link is the host's way to the address, or nil if it has none.
	link *model.Link
}

// address is one of a container's. Containers on separate links may have the same.
type address struct {
	portmap.Owner
	netip.Addr
}

// wiringOf fails if the container's link cannot be found.
func (x *exam) wiringOf(c runningContainer, addr netip.Addr) (w wiring, err error) {
	if known, found := x.wirings[address{c.Owner, addr}]; found {
		return known, nil
	}
	if c.record != nil {
		// The record has the address, so it has this interface.
		iface := c.record.Interfaces[slices.IndexFunc(c.record.Interfaces, func(i model.Interface) bool { return model.HasAddr(i.Addrs, addr) })]
		w.sandbox = c.record.Sandbox
		if w.inside, err = sandbox.Find(w.sandbox, iface.LinkID); w.inside == nil {
			return w, cmp.Or(err, fmt.Errorf("it has no link %s", iface.Name))
		}
	} else if users := x.scan().Users(addr); len(users) == 1 {
		w.sandbox, w.inside = users[0].Sandbox, &users[0].Link
	} else {
		return w, cmp.Or(x.scan().Err(), fmt.Errorf("%d namespaces have its address", len(users)))
	}
	if peer := linkAt(w.inside.Parent); w.inside.Kind == "veth" && peer != nil && peer.Kind == "veth" && peer.Parent == w.inside.Index {
		w.peer = peer
	}
	if link := x.linkTo(addr); link != nil && w.connects(link) {
		w.link = link
	}
	x.wirings[address{c.Owner, addr}] = w
	return w, nil
}

// linkAt returns nil for a link that the host does not have, or no longer.
func linkAt(index int) *model.Link {
	if index == 0 {
		return nil
	}
	link, _ := rtnl.Host.LinkAt(index)
	return link
}

// connects reports whether what the host sends on link gets to the container without
// leaving the machine.
func (w wiring) connects(link *model.Link) bool {
	if w.peer == nil {
		return link.Kind == w.inside.Kind && link.Parent == w.inside.Parent && (link.Kind == "macvlan" || link.Kind == "ipvlan")
	}
	if link.Index == w.peer.Index || link.Index == w.peer.Master {
		return true
	}
	// A VLAN's gateway is a veth into the bridge, or a vlan link on top of it.
	lower := linkAt(link.Parent)
	return w.peer.Master != 0 && link.ParentNS == model.NoNSID && lower != nil && (lower.Master == w.peer.Master || lower.Index == w.peer.Master)
}

// linkTo returns the link on which the host is meant to reach a container, or nil. That
// is the main table's word, from which a VPN's rules may lead the packets away.
func (x *exam) linkTo(addr netip.Addr) *model.Link {
	if x.routes == nil {
		x.routes = map[netip.Prefix]*model.Link{}
		routes, _ := hostnet.MainRoutes() // checkSubnets reports a failure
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

// checkVeths finds pairs whose ends differ in MTU. A veth drops what is too large for
// the receiving end, and tells nobody.
func (x *exam) checkVeths() {
	for _, c := range x.containers {
		for _, addr := range c.addrs {
			w, _ := x.wiringOf(c, addr) // checkRecords reports a lost link
			if w.peer == nil || w.peer.MTU == w.inside.MTU {
				continue
			}
			f := Finding{Severity: Error, Code: MTUMismatch, Network: c.Network, Details: []string{fmt.Sprintf("%s of %s", w.inside.Name, c)},
				Cause: fmt.Sprintf("the MTU is %d in the container and %d at the host's end of its veth, so ", w.inside.MTU, w.peer.MTU),
				Fix:   `set "mtu" on the interface plugin's entry and on no later one, and restart the allocations`}
			// TCP keeps within the lower MTU of its two ends, but neighbours both have the higher.
			if w.inside.MTU > w.peer.MTU {
				f.Cause += "its large packets are lost"
			} else {
				f.Severity, f.Cause = Warning, f.Cause+"large UDP packets to it are lost"
			}
			x.reportAtMTU(f, w.inside.MTU)
		}
	}
}

// reportAtMTU reports a finding at the entry that has set an MTU, if there is one.
func (x *exam) reportAtMTU(f Finding, mtu int) {
	for _, n := range x.networks {
		for _, d := range n.cfg.Delegates {
			if n.cfg.Name == f.Network && d.Link == nil && string(d.Entry["mtu"]) == fmt.Sprint(mtu) {
				f.Fix = fmt.Sprintf(`move "mtu" from the %s entry to the interface plugin's, and restart the allocations`, d.Type)
				x.reportIn(n.file, n.locate(d.Field+".mtu"), f)
				return
			}
		}
	}
	x.report(f)
}
