package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// checkOverlaps finds subnets that overlap each other or the host's networks.
func checkOverlaps(x *survey.Survey) {
	for i, n := range x.Networks {
		for _, earlier := range x.Networks[:i] {
			if err := desired.Clash(n.Network, earlier.Network); err != nil {
				fault := config.FaultOf(err)
				x.ReportIn(n.File, conflist.Position{}, survey.Finding{
					Severity: survey.Warning,
					Code:     survey.SubnetOverlap,
					Cause:    fault.Problem(),
					Fix:      fault.Fix,
				})
			}
		}
	}
	routes, err := hostnet.MainRoutes()
	x.Failed("read the host's routes", err)
	for _, n := range x.Descriptions() {
		for _, pool := range n.Pools {
			for _, r := range pool.Ranges {
				if !pool.Routed {
					continue
				}
				refused := checkOccupant(x, n.Name, pool, r)
				if refused {
					continue
				}
				for _, route := range routes {
					checkRoute(x, n.Name, pool.Link, r.Subnet, route)
				}
			}
		}
	}
}

// checkOccupant finds the host's own address or router in a subnet. It reports
// whether that keeps the network from starting.
func checkOccupant(x *survey.Survey, name string, pool model.Pool, r model.Range) (refused bool) {
	occupant, err := hostnet.OccupantOf(pool, r)
	x.Failed("read the host's addresses and routes", err)
	if occupant == nil {
		return false
	}
	runs := slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return slices.ContainsFunc(c.Addrs, r.Subnet.Contains) })
	fix := "choose a subnet that `ip route` does not show, in " + subnetSetting(x, name)
	if bridge, _ := rtnl.Host.LinkNamed(pool.Link); bridge != nil && hostnet.Ours(bridge) && !runs {
		fix += ", and run: ip link del " + conflist.Quote(pool.Link)
	}
	x.Report(survey.Finding{
		Severity: survey.ErrorIf(!runs),
		Code:     survey.SubnetOverlap,
		Network:  name,
		Cause:    fmt.Sprintf("subnet %s contains %s, so a route to its containers cuts the host off there", r.Subnet, occupant),
		Fix:      fix,
	})
	return !runs
}

// checkRoute reports a route of the host's that overlaps a network's subnet. link is the
// network's own, and is empty for ptp.
func checkRoute(x *survey.Survey, name, link string, subnet netip.Prefix, route hostnet.MainRoute) {
	// VPNs cover the default route with its two halves.
	isDefault := route.To.Bits() <= 1
	// ptp has a route for each container.
	toPTPContainer := link == "" && route.To.IsSingleIP() && route.Link.Kind == "veth"
	isOwn := route.Link.Name == link || toPTPContainer || route.Link.Name == plan.GatewayHolderName(name)
	if !route.To.Overlaps(subnet) || isDefault || isOwn {
		return
	}
	effect := "traffic for its containers may leave there"
	if route.To.Bits() < subnet.Bits() {
		effect = "the host and its containers cannot reach that part of it"
	}
	x.Report(survey.Finding{
		Severity: survey.ErrorIf(route.To.Bits() >= subnet.Bits()),
		Code:     survey.SubnetOverlap,
		Network:  name,
		Cause:    fmt.Sprintf("subnet %s overlaps the host's route to %s on %s, so %s", subnet, route.To, route.Link.Name, effect),
		Fix:      "choose a subnet that `ip route` does not show, in " + subnetSetting(x, name),
	})
}
