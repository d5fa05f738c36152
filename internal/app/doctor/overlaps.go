package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// checkPools finds ranges that are full, or nearly so.
func checkPools(x *survey.Survey) {
	const nearlyFull = 0.9
	pools, err := survey.CountLeases(x.Descriptions())
	x.Failed("count leases", err)
	for _, pool := range pools {
		if float64(pool.Leased) < nearlyFull*pool.Size {
			continue
		}
		fix := "widen the range in " + subnetSetting(x, pool.Network)
		if slices.ContainsFunc(x.Leftovers, func(l heal.Leftover) bool {
			return l.Network == pool.Network && slices.ContainsFunc(l.Addrs, pool.Subnet.Contains)
		}) {
			fix = x.CommandOnFiles("gc")
		}
		x.Report(survey.Finding{Severity: survey.ErrorIf(float64(pool.Leased) >= pool.Size), Code: survey.PoolFull, Network: pool.Network, Fix: fix,
			Cause: fmt.Sprintf("%d of the %.0f addresses in %s are leased", pool.Leased, pool.Size, pool.Subnet)})
	}
}

// checkOverlaps finds subnets that overlap each other or the host's networks.
func checkOverlaps(x *survey.Survey) {
	for i, n := range x.Networks {
		for _, earlier := range x.Networks[:i] {
			if err := desired.Clash(n.Network, earlier.Network); err != nil {
				fault := config.FaultOf(err)
				x.ReportIn(n.File, conflist.Position{}, survey.Finding{Severity: survey.Warning, Code: survey.SubnetOverlap, Cause: fault.Problem(), Fix: fault.Fix})
			}
		}
	}
	routes, err := hostnet.MainRoutes()
	x.Failed("read the host's routes", err)
	for _, n := range x.Descriptions() {
		for _, pool := range n.Pools {
			for _, r := range pool.Ranges {
				if !pool.Routed || checkOccupant(x, n.Name, pool, r) {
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
	if x.Failed("read the host's addresses and routes", err); occupant == nil {
		return false
	}
	runs := slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return slices.ContainsFunc(c.Addrs, r.Subnet.Contains) })
	fix := "choose a subnet that `ip route` does not show, in " + subnetSetting(x, name)
	if bridge, _ := rtnl.Host.LinkNamed(pool.Link); bridge != nil && hostnet.Ours(bridge) && !runs {
		fix += ", and run: ip link del " + conflist.Quote(pool.Link)
	}
	x.Report(survey.Finding{Severity: survey.ErrorIf(!runs), Code: survey.SubnetOverlap, Network: name, Fix: fix,
		Cause: fmt.Sprintf("subnet %s contains %s, so a route to its containers cuts the host off there", r.Subnet, occupant)})
	return !runs
}

func checkRoute(x *survey.Survey, name, link string, subnet netip.Prefix, route hostnet.MainRoute) {
	// VPNs cover the default route with its two halves. ptp has a route for each container.
	ptp := link == "" && route.To.IsSingleIP() && route.Link.Kind == "veth"
	if !route.To.Overlaps(subnet) || route.To.Bits() <= 1 || route.Link.Name == link || ptp {
		return
	}
	effect := "traffic for its containers may leave there"
	if route.To.Bits() < subnet.Bits() {
		effect = "the host and its containers cannot reach that part of it"
	}
	x.Report(survey.Finding{Severity: survey.ErrorIf(route.To.Bits() >= subnet.Bits()), Code: survey.SubnetOverlap, Network: name,
		Cause: fmt.Sprintf("subnet %s overlaps the host's route to %s on %s, so %s", subnet, route.To, route.Link.Name, effect),
		Fix:   "choose a subnet that `ip route` does not show, in " + subnetSetting(x, name)})
}

// subnetSetting says where a network's addresses are chosen.
func subnetSetting(x *survey.Survey, network string) string {
	if x.IsBuiltIn(network) {
		return "bridge_network_subnet of Nomad's client block"
	}
	return "the conflist"
}
