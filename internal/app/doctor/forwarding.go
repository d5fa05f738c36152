package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// flow is a kind of connection that the host must forward. A chain whose policy is to drop is
// no fault in itself, since our rules usually get round it. It is one only if a flow ends there.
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

// checkForwarding follows each kind of connection through the forward hook, and names what drops it.
func checkForwarding(x *survey.Survey, family model.Family) {
	for _, f := range slices.Concat(flowsOfContainers(x), flowsOfEmptyNetworks(x)) {
		if f.IPv6 == (family == model.IPv6) {
			checkFlow(x, f, x.Firewalls[family])
		}
	}
}

// httpsPort stands for any port in a simulated outbound connection.
const httpsPort = 443

// outbound returns f as a connection from addr, behind link, to the rest of the world.
func (f flow) outbound(x *survey.Survey, addr netip.Addr, link string) flow {
	f.Packet = trace.Packet{IPv6: addr.Is6(), In: link, Out: x.Arrival(netip.Addr{}), Src: addr, Protocol: portmap.TCP, Port: httpsPort}
	f.what = "outbound connections"
	return f
}

// inbound returns f as a client's connection to a mapped port, whose container is behind link.
func (f flow) inbound(x *survey.Survey, port survey.Port, link string) flow {
	addr := port.To.Addr()
	f.Packet = trace.Packet{
		IPv6:     addr.Is6(),
		In:       x.Arrival(port.HostIP),
		Out:      link,
		Dst:      addr,
		Protocol: port.Protocol,
		Port:     port.ContainerPort,
		Mapped:   true,
	}
	f.what = "clients of host port " + port.String()
	f.port = &port
	return f
}

func flowsOfContainers(x *survey.Survey) (flows []flow) {
	for i, c := range x.Containers {
		for _, addr := range c.Addrs {
			link := x.LinkTo(addr)
			if link == nil {
				continue
			}
			f := flow{network: c.Network, owner: &x.Containers[i], subnet: x.SubnetOf(addr)}
			if x.Port == 0 && x.RoutedLink(c, addr) != nil {
				flows = append(flows, f.outbound(x, addr, link.Name))
			}
			for _, port := range c.PortsAt(addr) {
				if !port.HostIP.IsLoopback() {
					flows = append(flows, f.inbound(x, port, link.Name))
				}
			}
		}
	}
	return flows
}

// flowsOfEmptyNetworks returns the connections that the first container of each network would make.
func flowsOfEmptyNetworks(x *survey.Survey) (flows []flow) {
	if x.Port != 0 {
		return nil
	}
	for _, n := range x.Networks {
		if slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return c.Network == n.Config.Name }) {
			continue
		}
		for _, pool := range n.Network.Pools {
			if !pool.Routed {
				continue
			}
			for _, r := range pool.Ranges {
				f := flow{network: n.Config.Name, subnet: r.Subnet}
				flows = append(flows, f.outbound(x, r.Last, pool.Link))
			}
		}
	}
	return flows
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
		// Our accepts would get round this drop, but they are not due yet, or checkDrift has reported them missing.
		lacksOurAccepts := f.owner == nil || (f.owner.Record != nil && x.Drifted(model.Missing))
		if current && lacksOurAccepts {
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
		return // checkDrift has reported that, with a better fix.
	}
	cause := fmt.Sprintf("%s drops forwarded traffic of %s", culprit, f.subnet)
	if stop.Doubtful() {
		f.what += ", except from or to places that an earlier rule allows"
	}
	x.Report(survey.Finding{
		Severity: survey.ErrorIf(!stop.Doubtful() && f.owner != nil),
		Code:     survey.ForwardDropped,
		Network:  f.network,
		Cause:    cause,
		Details:  append(survey.FixNotes(stop), f.what),
		Fix:      fix,
	})
}
