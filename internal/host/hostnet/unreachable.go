package hostnet

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// unreachableMetric tells the unreachable routes of routed subnets from our other routes. It is so high
// that any other route to the same subnet wins.
const unreachableMetric = 4096

func unreachableRoute(subnet netip.Prefix) *netlink.Route {
	return &netlink.Route{Type: unix.RTN_UNREACHABLE, Dst: model.IPNet(subnet), Protocol: rtnl.Protocol, Priority: unreachableMetric}
}

// unreachableSubnets returns the subnets that have such a route.
func unreachableSubnets() ([]netip.Prefix, error) { return rtnl.UnreachableRoutes(unreachableMetric) }

func (s *pass) unreachable(subnet netip.Prefix) {
	// No container has the subnet's first address, so one lookup usually spares reading the table.
	_, err := rtnl.Lookup(rtnl.Query{Dst: subnet.Addr()})
	if errors.Is(err, unix.EHOSTUNREACH) {
		return
	}
	what := "the unreachable route for " + subnet.String()
	have, err := unreachableSubnets()
	if err != nil {
		s.fail(what, err)
	} else if !slices.Contains(have, subnet) {
		s.change(model.LinkDrift, what+" is missing", func() error { return netlink.RouteReplace(unreachableRoute(subnet)) })
	}
}

func (s *pass) removeUnreachable(subnet netip.Prefix) {
	what := "the unreachable route for " + subnet.String() + " is unused"
	s.change(model.LinkDrift, what, func() error { return netlink.RouteDel(unreachableRoute(subnet)) })
}
