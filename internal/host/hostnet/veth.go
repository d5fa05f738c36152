package hostnet

import (
	"errors"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

func (s *pass) veth(want model.Veth) {
	link, err := rtnl.Host.LinkAt(want.Index)
	if err != nil {
		s.fail(want.Name, err)
		return
	}
	// A veth cannot lose one end alone, so a missing port is a dead container.
	if link == nil || link.Kind != "veth" {
		return
	}
	if want.Bridge != "" {
		s.port(link, want)
	}
	s.up(link)
	if len(want.Gateways) > 0 {
		s.assign(link, want.Gateways)
	}
	if want.Localnet {
		s.sysctl(localnet(link.Name), "1")
	}
}

// port puts a veth back on its bridge if it has left it.
func (s *pass) port(link *model.Link, want model.Veth) {
	bridge := s.index(want.Bridge)
	if bridge != 0 && link.Master == bridge {
		return
	}
	rejoined := s.change(model.LinkDrift, link.Name+" is not a port of "+want.Bridge, func() error {
		return errors.Join(join(want, bridge), s.restoreMAC(want.Bridge))
	})
	if rejoined {
		s.rejoined[want.Bridge] = true
	}
}

// join makes a veth a port of the bridge with that index, with the settings that it had.
func join(p model.Veth, bridge int) error {
	link := rtnl.Device(p.Index)
	if bridge == 0 {
		return errors.New("the bridge is missing")
	}
	if err := netlink.LinkSetMasterByIndex(link, bridge); err != nil {
		return err
	}
	err := errors.Join(netlink.LinkSetHairpin(link, p.Hairpin), netlink.LinkSetIsolated(link, p.Isolated))
	if len(p.VLANs) > 0 {
		const defaultVLAN = 1
		err = errors.Join(err, netlink.BridgeVlanDel(link, defaultVLAN, false, false, false, true))
	}
	for _, vlan := range p.VLANs {
		err = errors.Join(err, netlink.BridgeVlanAdd(link, vlan.ID, vlan.PVID, vlan.Untagged, false, true))
	}
	return err
}

func (s *pass) route(want model.Route) {
	what := "the route to " + want.To.String() + " through " + want.Link
	link, err := rtnl.Host.LinkNamed(want.Link)
	if err != nil {
		s.fail(what, err)
		return
	}
	if link == nil {
		return
	}
	have, err := netlink.RouteGet(want.To.AsSlice())
	if err == nil && len(have) > 0 && have[0].LinkIndex == link.Index {
		return
	}
	s.change(model.LinkDrift, what+" is missing", func() error {
		route := through(want, link)
		// Without a preferred source, the kernel may pick one that the container
		// has no route back to.
		own, err := rtnl.Host.UsableAddrs(link.Index)
		for _, addr := range own {
			if addr.Addr().Is4() == want.To.Is4() && !addr.Addr().IsLinkLocalUnicast() {
				route.Src = addr.Addr().AsSlice()
			}
		}
		return errors.Join(err, netlink.RouteReplace(route))
	})
}

// through returns the route to one container's address on a link.
func through(r model.Route, link *model.Link) *netlink.Route {
	return &netlink.Route{LinkIndex: link.Index, Dst: model.IPNet(model.HostPrefix(r.To)), Scope: netlink.SCOPE_LINK}
}
