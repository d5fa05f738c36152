package hostnet

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// removeUnused undoes what is listed, on the links that still exist.
func (s *pass) removeUnused(unused model.Unused) {
	for _, route := range unused.Routes {
		s.onLink(route.Link, func(link *model.Link) { s.removeRoute(link, route) })
	}
	for _, subnet := range unused.Unreachable {
		s.subject = subnet.String()
		s.removeUnreachable(subnet)
	}
	for _, name := range slices.Sorted(maps.Keys(unused.Gateways)) {
		s.onLink(name, func(link *model.Link) { s.removeGateways(link, unused.Gateways[name]) })
	}
	for _, name := range unused.Localnet {
		s.onLink(name, func(*model.Link) { s.sysctl(localnet(name), "0") })
	}
	for _, name := range unused.Filtered {
		s.onLink(name, s.stopFiltering)
	}
	for _, name := range unused.Links {
		s.onLink(name, s.removeLink)
	}
}

// onLink calls undo if the link exists.
func (s *pass) onLink(name string, undo func(*model.Link)) {
	s.subject = name
	link, err := rtnl.Host.LinkNamed(name)
	if err != nil {
		s.fail(name, err)
	} else if link != nil {
		undo(link)
	}
}

func (s *pass) removeRoute(link *model.Link, route model.Route) {
	if have := LinkTo(route.To); have != nil && have.Index == link.Index {
		what := fmt.Sprintf("the route to %s through %s is unused", route.To, link.Name)
		s.change(model.LinkDrift, what, func() error { return netlink.RouteDel(through(route, link)) })
	}
}

func (s *pass) removeGateways(link *model.Link, gateways []netip.Prefix) {
	for _, gateway := range gateways {
		what := fmt.Sprintf("the address %s of %s is unused", gateway, link.Name)
		s.change(model.LinkDrift, what, func() error {
			return netlink.AddrDel(rtnl.Device(link.Index), &netlink.Addr{IPNet: model.IPNet(gateway)})
		})
	}
}

func (s *pass) stopFiltering(link *model.Link) {
	what := link.Name + " has nf_call_iptables on, although nothing filters its traffic"
	s.change(model.SysctlDrift, what, func() error { return rtnl.SetCallsNetfilter(link.Index, false) })
}

func (s *pass) removeLink(link *model.Link) {
	what := link.Kind + " " + link.Name + " is unused"
	s.change(model.LinkDrift, what, func() error { return rtnl.Host.DeleteLink(link.Index) })
}
