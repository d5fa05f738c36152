package hostnet

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// subnetRoutes restores the routes that the kernel added with a bridge's gateways. It
// leaves alone a bridge of the operator's, one in a VRF, and one with no container.
func (s *pass) subnetRoutes(want model.Bridge) {
	link, _ := rtnl.Host.LinkNamed(want.Name) // If this fails, the sync of the bridge has said so.
	if link == nil || !Ours(link) {
		return
	}
	inVRF := link.Master != 0
	if inVRF || !link.Running {
		return
	}
	have, _ := rtnl.Host.UsableAddrs(link.Index)
	for _, gateway := range want.Gateways {
		if !slices.Contains(have, gateway) || gateway.IsSingleIP() {
			continue
		}
		routed, err := hasRoute(gateway, link.Index)
		if err != nil {
			s.fail(want.Name, err)
		} else if !routed {
			what := fmt.Sprintf("the route to %s through %s is missing", gateway.Masked(), want.Name)
			s.change(model.LinkDrift, what, func() error { return addSubnetRoute(gateway, link.Index) })
		}
	}
}

// addSubnetRoute adds the route just as the kernel does with an address.
func addSubnetRoute(gateway netip.Prefix, index int) error {
	route := &netlink.Route{LinkIndex: index, Dst: model.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL}
	if gateway.Addr().Is4() {
		route.Scope = netlink.SCOPE_LINK
		route.Src = gateway.Addr().AsSlice()
	} else {
		route.Priority = 256
	}
	return existsIsFine(netlink.RouteAppend(route))
}

// hasRoute reports whether the gateway's subnet is routed to a link. It reads the table,
// which may be large, only if a neighbour of the gateway is routed elsewhere.
func hasRoute(gateway netip.Prefix, index int) (bool, error) {
	neighbour := gateway.Addr().Next()
	if !gateway.Contains(neighbour.Next()) {
		neighbour = gateway.Addr().Prev()
	}
	if link := LinkTo(neighbour); link != nil && link.Index == index {
		return true, nil
	}
	table, err := rtnl.Routes(unix.AF_UNSPEC)
	return slices.ContainsFunc(table, func(r model.TableRoute) bool { return r.Dst == gateway.Masked() && r.Link == index }), err
}
