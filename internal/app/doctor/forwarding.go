package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
)

// checkForwardingSysctls covers what the reconciler does not: stock containers, and the
// switches of single links.
func checkForwardingSysctls(x *survey.Survey) {
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			link := x.RoutedLink(c, addr)
			if link == nil {
				continue
			}
			keys := []sysctl.Key{sysctl.Forward6}
			if addr.Is4() {
				keys = []sysctl.Key{sysctl.Forward4, sysctl.IPv4(link.Name, "forwarding")}
				from := []string{x.Arrival(netip.Addr{})}
				for _, port := range c.Ports {
					from = append(from, x.Arrival(port.HostIP))
				}
				for _, name := range slices.Compact(from) {
					if name != "" {
						keys = append(keys, sysctl.IPv4(name, "forwarding"))
					}
				}
			}
			// The first switch sets all the others.
			off := slices.IndexFunc(keys, func(key sysctl.Key) bool { value, _ := key.Get(); return value == "0" })
			if off < 0 || slices.ContainsFunc(x.Seen.Drift, func(d model.Drift) bool { return strings.HasPrefix(d.What, string(keys[off])) }) {
				continue
			}
			x.Report(survey.Finding{Severity: survey.Error, Code: survey.SysctlWrong, Cause: string(keys[off]) + " is 0, so the host does not route for its containers",
				Fix: "sysctl -w " + conflist.Quote(string(keys[off])) + "=1"})
		}
	}
}

// flow is a kind of connection that the host must forward. A drop policy alone is
// no fault, since our rules usually get round it; only a flow that ends there is.
type flow struct {
	trace.Packet
	network string
	// subnet is what a fix should let pass.
	subnet netip.Prefix
	what   string
	// owner is nil while the network has no containers, and so no accept rules.
	owner *survey.Container
	// port is nil for a container's own connections.
	port *survey.Port
}

func flows(x *survey.Survey) (flows []flow) {
	const https = 443
	uplink := x.Arrival(netip.Addr{})
	add := func(f flow, addr netip.Addr, link string, to *survey.Port) {
		f.Packet = trace.Packet{IPv6: addr.Is6(), In: link, Out: uplink, Src: addr, Protocol: portmap.TCP, Port: https}
		if f.what = "outbound connections"; to != nil {
			f.Packet = trace.Packet{IPv6: addr.Is6(), In: x.Arrival(to.HostIP), Out: link, Dst: addr, Protocol: to.Protocol, Port: to.ContainerPort, Mapped: true}
			f.what, f.port = "clients of host port "+to.String(), to
		}
		flows = append(flows, f)
	}
	for i, c := range x.Containers {
		for _, addr := range c.Addrs {
			f := flow{network: c.Network, owner: &x.Containers[i]}
			link := x.LinkTo(addr)
			if link == nil {
				continue
			}
			if f.subnet = x.SubnetOf(addr); x.Port == 0 && x.RoutedLink(c, addr) != nil {
				add(f, addr, link.Name, nil)
			}
			for _, port := range c.Ports {
				if port.To.Addr() == addr && !port.HostIP.IsLoopback() {
					add(f, addr, link.Name, &port)
				}
			}
		}
	}
	for _, n := range x.Networks {
		if x.Port != 0 || slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return c.Network == n.Config.Name }) {
			continue
		}
		for _, pool := range n.Network.Pools {
			for _, r := range pool.Ranges {
				if pool.Routed {
					add(flow{network: n.Config.Name, subnet: r.Subnet}, r.Last, pool.Link, nil)
				}
			}
		}
	}
	return flows
}

// checkForwarding follows each kind of connection through the forward hook.
func checkForwarding(x *survey.Survey, family model.Family) {
	for _, f := range flows(x) {
		if f.IPv6 == (family == model.IPv6) {
			checkFlow(x, f, x.Firewalls[family])
		}
	}
}

func checkFlow(x *survey.Survey, f flow, fw trace.Firewall) {
	// An earlier chain may mark the packet for a later one to drop.
	var p trace.Packet
	if f.port != nil {
		p, _ = fw.Arrive(f.In, f.Src, netip.AddrPortFrom(f.port.HostIP, f.port.HostPort), f.port.To, f.Protocol, 0)
		p.Out = f.Out
	} else {
		p, _ = fw.Pass(f.Packet, trace.Arrival, trace.Translated)
	}
	p, stops := fw.Pass(p, trace.Forward)
	if p.Mark.Value != 0 {
		f.what += fmt.Sprintf(", which %s marks with %#x", p.MarkedBy, p.Mark.Value)
	}
	for _, stop := range stops {
		current := stop.Ruleset == fw.Current
		// Our accepts are not due yet, or their absence has been reported.
		if current && (f.owner == nil || (f.owner.Record != nil && x.Drifted(model.Missing))) {
			continue
		}
		culprit, fix := survey.BlameForwarding(stop, f.subnet, current)
		reportDrop(x, f, stop, culprit, fix)
	}
}

func reportDrop(x *survey.Survey, f flow, stop trace.Stop, culprit, fix string) {
	if f.port != nil && f.owner.Spare(*f.port) {
		return
	}
	if fix == survey.FirewalldFix(f.subnet) && x.Drifted(model.FirewalldDrift) {
		return // that has been reported, with a better fix
	}
	cause := fmt.Sprintf("%s drops forwarded traffic of %s", culprit, f.subnet)
	if stop.Doubtful() {
		f.what += ", except from or to places that an earlier rule allows"
	}
	x.Report(survey.Finding{Severity: survey.ErrorIf(!stop.Doubtful() && f.owner != nil), Code: survey.ForwardDropped, Network: f.network,
		Cause: cause, Details: append(survey.FixNotes(stop), f.what), Fix: fix})
}
