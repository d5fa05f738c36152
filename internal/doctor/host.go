package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/desired"
	"nomad-bridge-cni/internal/gc"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/kmod"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sysctl"
)

func (x *exam) checkModules() {
	frozen, _ := sysctl.Key("kernel/modules_disabled").Get()
	for _, n := range x.networks {
		for _, module := range kmod.Needed(n.cfg) {
			f := Finding{Severity: Error, Code: ModuleMissing, Network: n.cfg.Name}
			switch state := module.State(); {
			case state == kmod.Missing:
				f.Cause = fmt.Sprintf("the running kernel has no %s module", module)
				f.Fix = "install the running kernel's modules, or reboot if it was upgraded; then " + x.commandOnFiles("init")
			case state == kmod.Unloaded && frozen == "1":
				f.Cause = fmt.Sprintf("the %s module is not loaded, and kernel.modules_disabled forbids that now", module)
				f.Fix = fmt.Sprintf("echo %s >>/etc/modules-load.d/%s.conf, and reboot", module, config.PluginName)
			default:
				continue // the kernel loads it on first use
			}
			x.report(f)
		}
	}
	if kmod.Bridge.State() == kmod.Unloaded && frozen != "1" {
		x.report(Finding{Severity: Warning, Code: ModuleMissing, Fix: x.commandOnFiles("init"),
			Cause: `the bridge module is not loaded, so a Nomad agent that starts now may not place mode = "bridge" jobs`})
	}
}

// checkForwarding covers what the reconciler does not: stock containers, and the
// switches of single links.
func (x *exam) checkForwarding() {
	for _, c := range x.containers {
		for _, addr := range c.addrs {
			link := x.routedLink(c, addr)
			if link == nil {
				continue
			}
			keys := []sysctl.Key{sysctl.Forward6}
			if addr.Is4() {
				keys = []sysctl.Key{sysctl.Forward4, sysctl.IPv4(link.Name, "forwarding")}
				from := []string{x.arrival(netip.Addr{})}
				for _, port := range c.ports {
					from = append(from, x.arrival(port.HostIP))
				}
				for _, name := range slices.Compact(from) {
					if name != "" {
						keys = append(keys, sysctl.IPv4(name, "forwarding"))
					}
				}
			}
			// The first switch sets all the others.
			off := slices.IndexFunc(keys, func(key sysctl.Key) bool { value, _ := key.Get(); return value == "0" })
			if off < 0 || slices.ContainsFunc(x.seen.Drift, func(d model.Drift) bool { return strings.HasPrefix(d.What, string(keys[off])) }) {
				continue
			}
			x.report(Finding{Severity: Error, Code: SysctlWrong, Cause: string(keys[off]) + " is 0, so the host does not route for its containers",
				Fix: "sysctl -w " + conflist.Quote(string(keys[off])) + "=1"})
		}
	}
}

// routedLink returns the link to addr if the host is the container's gateway.
func (x *exam) routedLink(c runningContainer, addr netip.Addr) *model.Link {
	link := x.linkTo(addr)
	switch {
	case link == nil:
	case c.record == nil && (link.Kind == "bridge" || strings.HasPrefix(link.Name, "veth")):
		return link
	case c.record != nil && slices.ContainsFunc(c.record.Network.Pools, func(p model.Pool) bool { return p.Routed && p.Ranges.Covers(addr) }):
		return link
	}
	return nil
}

func (x *exam) checkPools() {
	const nearlyFull = 0.9
	pools, err := Pools(x.descriptions())
	x.failed("count leases", err)
	for _, pool := range pools {
		if float64(pool.Leased) < nearlyFull*pool.Size {
			continue
		}
		fix := "widen the range in " + x.subnetSetting(pool.Network)
		if slices.ContainsFunc(x.leftovers, func(l gc.Leftover) bool {
			return l.Network == pool.Network && slices.ContainsFunc(l.Addrs, pool.Subnet.Contains)
		}) {
			fix = x.commandOnFiles("gc")
		}
		x.report(Finding{Severity: severityIf(float64(pool.Leased) >= pool.Size), Code: PoolFull, Network: pool.Network, Fix: fix,
			Cause: fmt.Sprintf("%d of the %.0f addresses in %s are leased", pool.Leased, pool.Size, pool.Subnet)})
	}
}

func (x *exam) checkSubnets() {
	for i, n := range x.networks {
		for _, earlier := range x.networks[:i] {
			if err := desired.Clash(n.Network, earlier.Network); err != nil {
				fault := config.FaultOf(err)
				x.reportIn(n.file, conflist.Position{}, Finding{Severity: Warning, Code: SubnetOverlap, Cause: fault.Problem(), Fix: fault.Fix})
			}
		}
	}
	routes, err := hostnet.MainRoutes()
	x.failed("read the host's routes", err)
	for _, n := range x.descriptions() {
		for _, pool := range n.Pools {
			for _, r := range pool.Ranges {
				if !pool.Routed || x.checkOccupant(n.Name, pool, r) {
					continue
				}
				for _, route := range routes {
					x.checkRoute(n.Name, pool.Link, r.Subnet, route)
				}
			}
		}
	}
}

// checkOccupant finds the host's own address or router in a subnet. It reports
// whether that keeps the network from starting.
func (x *exam) checkOccupant(name string, pool model.Pool, r model.Range) (refused bool) {
	occupant, err := hostnet.OccupantOf(pool, r)
	if x.failed("read the host's addresses and routes", err); occupant == nil {
		return false
	}
	runs := slices.ContainsFunc(x.containers, func(c runningContainer) bool { return slices.ContainsFunc(c.addrs, r.Subnet.Contains) })
	fix := "choose a subnet that `ip route` does not show, in " + x.subnetSetting(name)
	if bridge, _ := rtnl.Host.LinkNamed(pool.Link); bridge != nil && hostnet.Ours(bridge) && !runs {
		fix += ", and run: ip link del " + conflist.Quote(pool.Link)
	}
	x.report(Finding{Severity: severityIf(!runs), Code: SubnetOverlap, Network: name, Fix: fix,
		Cause: fmt.Sprintf("subnet %s contains %s, so a route to its containers cuts the host off there", r.Subnet, occupant)})
	return !runs
}

func (x *exam) checkRoute(name, link string, subnet netip.Prefix, route hostnet.MainRoute) {
	// VPNs cover the default route with its two halves. ptp has a route for each container.
	ptp := link == "" && route.To.IsSingleIP() && route.Link.Kind == "veth"
	if !route.To.Overlaps(subnet) || route.To.Bits() <= 1 || route.Link.Name == link || ptp {
		return
	}
	effect := "traffic for its containers may leave there"
	if route.To.Bits() < subnet.Bits() {
		effect = "the host and its containers cannot reach that part of it"
	}
	x.report(Finding{Severity: severityIf(route.To.Bits() >= subnet.Bits()), Code: SubnetOverlap, Network: name,
		Cause: fmt.Sprintf("subnet %s overlaps the host's route to %s on %s, so %s", subnet, route.To, route.Link.Name, effect),
		Fix:   "choose a subnet that `ip route` does not show, in " + x.subnetSetting(name)})
}

// subnetSetting says where a network's addresses are chosen.
func (x *exam) subnetSetting(network string) string {
	if x.isBuiltIn(network) {
		return "bridge_network_subnet of Nomad's client block"
	}
	return "the conflist"
}

func (x *exam) checkMTUs() {
	const stockMTU = 1500
	uplink, err := hostnet.Uplink()
	x.failed("find the uplink", err)
	tooHigh := func(mtu int, limit *model.Link, fix string) Finding {
		return Finding{Severity: Warning, Code: MTUTooHigh, Fix: fix,
			Cause: fmt.Sprintf("the MTU of %d is above the %d of %s, so large packets are lost where ICMP is filtered", mtu, limit.MTU, limit.Name)}
	}
	if x.builtIn != nil && uplink != nil && stockMTU > uplink.MTU {
		f := tooHigh(stockMTU, uplink, `move the mode = "bridge" jobs to a network of this plugin, which takes the uplink's MTU`)
		f.Network = x.builtIn.Name
		x.report(f)
	}
	for _, n := range x.networks {
		limit := uplink
		if n.cfg.MTUFrom != "" {
			limit, _ = rtnl.Host.LinkNamed(n.cfg.MTUFrom) // its absence is the plan's fault
		}
		for _, d := range n.cfg.Delegates {
			if limit == nil || d.Link == nil || !d.Link.Gateway {
				continue
			}
			mtu, fix := d.Link.MTU, fmt.Sprintf(`set "mtu": %d on the %s entry, and restart its allocations`, limit.MTU, d.Type)
			if n.stock {
				mtu = cmp.Or(mtu, stockMTU)
			} else if bridge, _ := rtnl.Host.LinkNamed(d.Link.Bridge); mtu == 0 && d.Link.Bridge != "" && bridge != nil {
				mtu = bridge.MTU
				if hostnet.Ours(bridge) {
					fix = x.commandOnFiles("init") + " # running allocations keep their MTU until they restart"
				}
			}
			const leastIPv6 = 1280 // we never go below it on a network with IPv6
			if mtu > limit.MTU && (mtu != leastIPv6 || d.Link.MTU != 0) {
				x.reportIn(n.file, n.locate(d.Field+".mtu"), tooHigh(mtu, limit, fix))
			}
		}
	}
}
