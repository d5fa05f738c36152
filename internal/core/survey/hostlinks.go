package survey

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// LinkAt returns nil for a link that the host does not have, or no longer.
func LinkAt(index int) *model.Link {
	if index == 0 {
		return nil
	}
	link, _ := rtnl.Host.LinkAt(index)
	return link
}

// Arrival returns the link on which clients reach one of the host's addresses. That is the
// uplink for the zero or the unspecified address, and for one on a dummy or loopback link.
func (x *Survey) Arrival(hostIP netip.Addr) string {
	if x.arrivals == nil {
		x.arrivals = x.findArrivals()
	}
	return cmp.Or(x.arrivals[hostIP], x.arrivals[netip.Addr{}])
}

// findArrivals returns the name of the link for each of the host's addresses, and the uplink's for the zero address.
func (x *Survey) findArrivals() map[netip.Addr]string {
	arrivals := map[netip.Addr]string{}
	uplink, _ := hostnet.Uplink() // The check of the MTUs reports a failure.
	if uplink != nil {
		arrivals[netip.Addr{}] = uplink.Name
	}
	links, err := net.Interfaces()
	x.Failed("list the host's links", err)
	for _, l := range links {
		link := LinkAt(l.Index)
		if link == nil || link.Kind == "dummy" || l.Flags&net.FlagLoopback != 0 {
			continue
		}
		addrs, _ := rtnl.Host.UsableAddrs(link.Index) // The link may have gone meanwhile.
		for _, addr := range addrs {
			arrivals[addr.Addr()] = link.Name
		}
	}
	return arrivals
}

// HostAddress returns the uplink's address in a container's family, or else that of link,
// which leads to the container. It is not valid if neither has one.
func (x *Survey) HostAddress(container netip.Addr, link *model.Link) netip.Addr {
	uplink, _ := rtnl.Host.LinkNamed(x.Arrival(netip.Addr{})) // The host may have no uplink.
	return cmp.Or(AddressOn(uplink, container), AddressOn(link, container))
}

// AddressOn returns the host's address on a link, in a container's family and if possible in
// its subnet. The link may be nil. The address is not valid if there is none.
func AddressOn(link *model.Link, container netip.Addr) (found netip.Addr) {
	if link == nil {
		return found
	}
	addrs, _ := rtnl.Host.Addrs(link.Index) // The link may have gone meanwhile.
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
