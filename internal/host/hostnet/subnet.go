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
func (s *syncer) subnetRoutes(want model.Bridge) {
	link, _ := rtnl.Host.LinkNamed(want.Name) // bridge has reported a failure
	if link == nil || !Ours(link) || link.Master != 0 || !link.Running {
		return
	}
	have, _ := rtnl.Host.UsableAddrs(link.Index)
	for _, gateway := range want.Gateways {
		if !slices.Contains(have, gateway) || gateway.IsSingleIP() {
			continue
		}
		routed, err := hasRoute(gateway, link.Index)
		if s.fail(want.Name, err) || routed {
			continue
		}
		s.change(model.LinkDrift, fmt.Sprintf("the route to %s through %s is missing", gateway.Masked(), want.Name), func() error {
			route := &netlink.Route{LinkIndex: link.Index, Dst: model.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL}
			if gateway.Addr().Is4() {
				route.Scope, route.Src = netlink.SCOPE_LINK, gateway.Addr().AsSlice()
			} else {
				route.Priority = 256 // the kernel's own metric
			}
			return existsIsFine(netlink.RouteAppend(route))
		})
	}
}

// hasRoute reads the table, which may be large, only if a neighbour of the gateway is
// routed elsewhere.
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
