package detach

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// RouteToHost lets the container reach the host's addresses on the parent link, and
// those that its ports are mapped on, by way of the host-side links.
func RouteToHost(netns *sandbox.Netns, rec *model.Attachment) error {
	for _, iface := range rec.Interfaces {
		link := rec.Network.HostLink(iface.HostLink)
		if link == nil || iface.Index == 0 {
			continue
		}
		parent, err := rtnl.Host.LinkNamed(link.Parent)
		if err != nil {
			return err
		}
		if parent == nil { // The container's link has gone with it.
			continue
		}
		destinations, err := hostAddrs(parent, rec)
		if err != nil {
			return err
		}
		// A gateway is of use only if the interface has an address of its family.
		gateways := slices.DeleteFunc(slices.Clone(link.Addrs), func(gateway netip.Addr) bool {
			return !slices.ContainsFunc(iface.Addrs, func(a netip.Prefix) bool { return a.Addr().Is4() == gateway.Is4() })
		})
		if err := netns.RouteVia(iface.LinkID, destinations, gateways); err != nil {
			return err
		}
	}
	return nil
}

// hostAddrs returns the addresses of the parent link, and those that rec's ports are mapped on.
func hostAddrs(parent *model.Link, rec *model.Attachment) (addrs []netip.Addr, err error) {
	own, err := rtnl.Host.UsableAddrs(parent.Index)
	if err != nil {
		return nil, err
	}
	for _, addr := range own {
		addrs = append(addrs, addr.Addr())
	}
	for _, m := range rec.Ports.Mappings {
		if m.Specific() && !m.HostIP.IsLoopback() && !slices.Contains(addrs, m.HostIP) {
			addrs = append(addrs, m.HostIP)
		}
	}
	return addrs, nil
}
