package hostnet

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// Sink is the model.Syncer of a link that discards what is routed to it, and of its routes. With no ranges
// the link is removed.
//
// It keeps packets for ranges that are meant to be translated on the host even while the rules are lost. An
// unreachable route would not do: the host's own clients are routed before they are translated. The link is
// a bridge without ports, since some kernels lack the dummy kind.
type Sink struct {
	Name   string
	Ranges []netip.Prefix
}

// Diff implements model.Syncer.
func (k Sink) Diff(context.Context) model.Report { return k.sync(newPass(true)) }

// Apply implements model.Syncer.
func (k Sink) Apply(context.Context) model.Report { return k.sync(newPass(false)) }

func (k Sink) sync(s *pass) model.Report {
	s.subject = k.Name
	if len(k.Ranges) == 0 {
		s.onLink(k.Name, func(link *model.Link) {
			if Ours(link) {
				s.removeLink(link)
			}
		})
		return s.Report
	}
	link := s.ensure("bridge", k.Name, k.create)
	if link == nil {
		return s.Report
	}
	if anyIPv6(k.Ranges) {
		s.sysctl(sysctl.IPv6(k.Name, "disable_ipv6"), "0")
	}
	s.up(link)
	k.syncRoutes(s, link)
	return s.Report
}

func (k Sink) create() error {
	const ethernetMTU = 1500
	if err := createBridge(model.Bridge{Name: k.Name, MAC: StableMAC(k.Name), MTU: ethernetMTU}); err != nil {
		return err
	}
	link, err := netlink.LinkByName(k.Name)
	if err != nil {
		return err
	}
	// Without a link-local address, programs that look for the host's networks pass it over.
	_ = sysctl.IPv6(k.Name, "addr_gen_mode").Set("1") // The host may have no IPv6.
	// Otherwise packets would wait for a neighbour, and each address would fill an entry of the host's table.
	return netlink.LinkSetARPOff(link)
}

func (k Sink) syncRoutes(s *pass, link *model.Link) {
	table, err := rtnl.Routes(unix.AF_UNSPEC)
	if err != nil {
		s.fail("the routes of "+k.Name, err)
		return
	}
	const metric = 520 // The kernel replaces only a route with the same metric, so other programs' stay.
	request := func(to netip.Prefix) *netlink.Route {
		return &netlink.Route{LinkIndex: link.Index, Dst: model.IPNet(to), Protocol: rtnl.Protocol, Priority: metric}
	}
	var have []netip.Prefix
	for _, route := range table {
		if route.Link == link.Index && route.Metric == metric {
			have = append(have, route.Dst)
		}
	}
	for _, to := range k.Ranges {
		if !slices.Contains(have, to) {
			s.change(model.LinkDrift, fmt.Sprintf("%s lacks the route to %s", k.Name, to), func() error { return netlink.RouteReplace(request(to)) })
		}
	}
	for _, to := range have {
		if !slices.Contains(k.Ranges, to) {
			s.change(model.LinkDrift, fmt.Sprintf("%s has a stale route to %s", k.Name, to), func() error { return netlink.RouteDel(request(to)) })
		}
	}
}
