package hostnet

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

func localnet(link string) sysctl.Key { return sysctl.IPv4(link, "route_localnet") }

func localnetOn(link string) bool {
	value, _ := localnet(link).Get()
	return value == "1"
}

// WithLocalnet returns the links, other than lo, that among selects and that have
// route_localnet on.
func WithLocalnet(among func(name string) bool) (names []string, err error) {
	links, err := rtnl.Host.Links()
	for _, l := range links {
		if l.Name != "lo" && among(l.Name) && localnetOn(l.Name) {
			names = append(names, l.Name)
		}
	}
	return names, err
}

// UpdateOwned returns the claims that go with want, and what the old ones asked of the host
// that must now be undone: left in place, a gateway would hold the route to a subnet
// that has moved. It changes nothing. vacant says that no container is in a subnet.
//
// A claim lasts until what it names is seen to be gone, so that none is lost in a crash.
func UpdateOwned(old model.Owned, want model.Links, vacant func(netip.Prefix) bool) (model.Owned, model.Unused, error) {
	c := ownership{unused: model.Unused{Gateways: map[string][]netip.Prefix{}}, vacant: vacant}
	for _, bridge := range want.Bridges {
		c.keep(bridge, findBridge(old.Bridges, bridge.Name))
	}
	for _, bridge := range old.Bridges {
		if findBridge(want.Bridges, bridge.Name) == nil {
			c.giveUp(bridge)
		}
	}
	for _, link := range want.HostLinks {
		c.HostLinks = append(c.HostLinks, link.Name)
	}
	for _, name := range old.HostLinks {
		if !slices.Contains(c.HostLinks, name) && c.link(name) != nil {
			c.HostLinks, c.unused.Links = append(c.HostLinks, name), append(c.unused.Links, name)
		}
	}
	for _, name := range want.Localnet {
		if slices.Contains(old.Localnet, name) || !localnetOn(name) {
			c.Localnet = append(c.Localnet, name)
		}
	}
	for _, name := range old.Localnet {
		if !slices.Contains(want.Localnet, name) && localnetOn(name) {
			c.giveUpLocalnet(name, findBridge(want.Bridges, name) != nil)
		}
	}
	c.claimFilters(old.Filtered, want.Filtered)
	return c.Owned, c.unused, c.err
}

func findBridge(bridges []model.Bridge, name string) *model.Bridge {
	if i := slices.IndexFunc(bridges, func(b model.Bridge) bool { return b.Name == name }); i >= 0 {
		return &bridges[i]
	}
	return nil
}

type ownership struct {
	model.Owned
	unused model.Unused
	vacant func(netip.Prefix) bool
	err    error
}

func (c *ownership) link(name string) *model.Link {
	link, err := rtnl.Host.LinkNamed(name)
	c.err = errors.Join(c.err, err)
	return link
}

// keep claims a bridge that is wanted. old is its earlier claim, or nil.
func (c *ownership) keep(want model.Bridge, old *model.Bridge) {
	link := c.link(want.Name)
	ours := link == nil || Ours(link)
	claim := model.Bridge{Name: want.Name, Gateways: slices.Clone(want.Gateways), Localnet: want.Localnet && (ours || !localnetOn(want.Name))}
	claim.Localnet = claim.Localnet || (old != nil && old.Localnet)
	if old != nil && link != nil && ours {
		have, err := rtnl.Host.UsableAddrs(link.Index)
		c.err = errors.Join(c.err, err)
		for _, gateway := range old.Gateways {
			if !slices.Contains(have, gateway) || slices.Contains(want.Gateways, gateway) {
				continue
			}
			if claim.Gateways = append(claim.Gateways, gateway); c.vacant(gateway.Masked()) {
				c.unused.Gateways[want.Name] = append(c.unused.Gateways[want.Name], gateway)
			}
		}
	}
	c.Bridges = append(c.Bridges, claim)
}

// giveUp deals with a bridge that is no longer wanted, once no container is on it.
func (c *ownership) giveUp(old model.Bridge) {
	link := c.link(old.Name)
	if link == nil || link.Kind != "bridge" {
		return
	}
	ports, err := rtnl.Host.Ports(link.Index)
	switch c.err = errors.Join(c.err, err); {
	case slices.ContainsFunc(ports, leadsToContainer):
		c.Occupied = append(c.Occupied, old.Name)
	case Ours(link) && len(ports) == 0:
		c.unused.Links = append(c.unused.Links, old.Name)
	case old.Localnet && localnetOn(old.Name):
		c.unused.Localnet = append(c.unused.Localnet, old.Name)
	default:
		return
	}
	c.Bridges = append(c.Bridges, old)
}

// giveUpLocalnet has route_localnet turned off on another program's link, once no
// container is on it. wanted says that the link is also the bridge of a network.
func (c *ownership) giveUpLocalnet(name string, wanted bool) {
	link := c.link(name)
	if c.Localnet = append(c.Localnet, name); link == nil || wanted {
		return
	}
	ports, err := rtnl.Host.Ports(link.Index)
	if c.err = errors.Join(c.err, err); slices.ContainsFunc(ports, leadsToContainer) {
		c.Occupied = append(c.Occupied, name)
	} else {
		c.unused.Localnet = append(c.unused.Localnet, name)
	}
}

func leadsToContainer(port model.Link) bool {
	return port.Kind == "veth" && port.ParentNS != model.NoNSID
}

func (s *syncer) removeUnused(unused model.Unused) {
	// remove calls undo for a link that exists.
	remove := func(name string, undo func(*model.Link)) {
		s.subject = name
		if link, err := rtnl.Host.LinkNamed(name); !s.fail(name, err) && link != nil {
			undo(link)
		}
	}
	for _, route := range unused.Routes {
		remove(route.Link, func(link *model.Link) {
			if have := LinkTo(route.To); have != nil && have.Index == link.Index {
				s.change(model.LinkDrift, fmt.Sprintf("the route to %s through %s is unused", route.To, link.Name),
					func() error { return netlink.RouteDel(through(route, link)) })
			}
		})
	}
	for _, name := range slices.Sorted(maps.Keys(unused.Gateways)) {
		remove(name, func(link *model.Link) {
			for _, gateway := range unused.Gateways[name] {
				s.change(model.LinkDrift, fmt.Sprintf("the address %s of %s is unused", gateway, name),
					func() error {
						return netlink.AddrDel(rtnl.Device(link.Index), &netlink.Addr{IPNet: model.IPNet(gateway)})
					})
			}
		})
	}
	for _, name := range unused.Localnet {
		remove(name, func(*model.Link) { s.sysctl(localnet(name), "0") })
	}
	for _, name := range unused.Filtered {
		remove(name, func(link *model.Link) {
			s.change(model.SysctlDrift, name+" has nf_call_iptables on, although nothing filters its traffic", func() error { return rtnl.SetCallsNetfilter(link.Index, false) })
		})
	}
	for _, name := range unused.Links {
		remove(name, func(link *model.Link) {
			s.change(model.LinkDrift, link.Kind+" "+name+" is unused", func() error { return rtnl.Host.DeleteLink(link.Index) })
		})
	}
}
