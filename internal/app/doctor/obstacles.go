package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// checkObstacles finds what other programs have put in the ports' way, besides a drop
// of all forwarding: routing rules, early drops, isolation and marks.
func checkObstacles(x *survey.Survey, family model.Family) {
	fw := x.Firewalls[family]
	policy, err := trace.ReadRouting(family)
	x.Failed("read the policy routing", err)
	bridges := clientBridges(x, fw, family)
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			ports := slices.DeleteFunc(slices.Clone(c.Ports), func(p survey.Port) bool { return p.To.Addr() != addr })
			if model.FamilyOf(addr) != family || (len(ports) == 0 && (policy == nil || x.Port != 0)) {
				continue
			}
			w, _ := x.WiringOf(c, addr) // CheckContainers reports a lost link
			if w.Link == nil {
				continue
			}
			target := trace.Target{Addr: addr, Subnet: x.SubnetOf(addr), Link: w.Link, Routed: x.RoutedLink(c, addr) != nil}
			for _, p := range ports {
				target.Ports, target.Mark = append(target.Ports, p.Mapping), hairpinMark(c, p)
				way := portWay{Survey: x, fw: fw, c: c, port: p, link: w.Link.Name}
				if !p.HostIP.IsLoopback() {
					way.checkClients(bridges)
					way.checkHairpin()
				}
			}
			if policy == nil {
				continue
			}
			for _, fault := range policy.Check(target, fw) {
				x.Report(survey.Finding{Severity: survey.ErrorIf(fault.Broken), Code: survey.RouteWrong, Network: c.Network, Cause: fault.Cause, Details: []string{fault.What}, Fix: fault.Fix})
			}
		}
	}
}

// markBit returns the mark by which the port rules of iptables ask for masquerading.
func markBit(c survey.Container) uint32 {
	if c.Record != nil && len(c.Record.Network.Chains) > 0 {
		return 1 << c.Record.Network.Chains[0].MarkBit
	}
	return 1 << portmap.DefaultMarkBit
}

// hairpinMark returns what a port's clients on localhost and in its subnet are marked
// with, or 0.
func hairpinMark(c survey.Container, p survey.Port) uint32 {
	if p.Backend != model.IPTables || (c.Record != nil && c.Record.Ports.SNAT == portmap.SNATNone) {
		return 0
	}
	return markBit(c)
}

// clientBridge is a bridge whose containers may be clients of mapped ports.
type clientBridge struct {
	name   string
	client netip.Addr
}

// clientBridges returns the host's bridges. Unless a port is being followed, it leaves
// out those that are sealed on purpose and reach nothing, like Docker's internal ones.
func clientBridges(x *survey.Survey, fw trace.Firewall, family model.Family) (bridges []clientBridge) {
	const https = 443
	links, err := rtnl.Host.LinksOfKind("bridge")
	x.Failed("list the host's bridges", err)
	for _, link := range links {
		addrs, _ := rtnl.Host.Addrs(link.Index) // it has gone meanwhile
		own := slices.IndexFunc(addrs, func(a rtnl.Addr) bool { return a.Usable() && model.FamilyOf(a.Addr()) == family })
		if link.Kind != "bridge" || !link.Up || own < 0 {
			continue
		}
		b := clientBridge{link.Name, trace.Neighbour(addrs[own].Prefix, addrs)}
		_, sealed := fw.Pass(trace.Packet{IPv6: family == model.IPv6, In: b.name, Out: x.Arrival(netip.Addr{}), Src: b.client,
			Dst: trace.Elsewhere(family), Protocol: portmap.TCP, Port: https}, trace.Forward)
		if len(sealed) == 0 || x.Port != 0 {
			bridges = append(bridges, b)
		}
	}
	return bridges
}

// portWay is the way to one mapped port, which ends on link.
type portWay struct {
	*survey.Survey
	fw   trace.Firewall
	c    survey.Container
	port survey.Port
	link string
	// clients says whose way it is, unless it is everyone's.
	clients string
}

// send returns a client's packet as it leaves for the container, and the drops on its
// way: before the routing decision, and after. mark is set along with the translation.
func (w portWay) send(from string, client netip.Addr, mark uint32) (p trace.Packet, early, late []trace.Stop) {
	p, early = w.fw.Arrive(from, client, netip.AddrPortFrom(w.port.HostIP, w.port.HostPort), w.port.To, w.port.Protocol, mark)
	p.Out = w.link
	p, late = w.fw.Pass(p, trace.Forward, trace.Departure)
	return p, early, late
}

func (w portWay) found(severity survey.Severity, code survey.Code, cause, fix string, notes ...string) {
	if w.c.Spare(w.port) {
		return
	}
	detail := fmt.Sprintf("%s of %s", w.port, w.c)
	if w.clients != "" {
		detail += ", " + w.clients
	}
	w.Report(survey.Finding{Severity: severity, Code: code, Network: w.c.Network, Cause: cause, Fix: fix, Details: append(notes, detail)})
}

// checkClients follows clients from outside, and from the host's other bridges.
func (w portWay) checkClients(bridges []clientBridge) {
	uplink := w.Arrival(w.port.HostIP)
	p, early, late := w.send(uplink, netip.Addr{}, 0)
	for _, stop := range early {
		culprit, fix := survey.BlameRule(stop)
		w.found(survey.ErrorIf(!stop.Doubtful()), survey.PortBlocked, culprit+" drops clients of mapped ports before they are forwarded", fix)
	}
	if bit := markBit(w.c); p.Mark.Value&bit != 0 && w.fw.Current.Jumps("POSTROUTING", portmap.MasqChain) {
		w.found(survey.Warning, survey.MarkConflict, fmt.Sprintf("%s sets the mark %#x, which asks the port mappings for masquerading, so containers "+
			"do not see their clients' addresses", p.MarkedBy, bit), otherMarkBit)
	}
	if len(early)+len(late) > 0 {
		return // it is not the bridges that are singled out
	}
	for _, b := range bridges {
		if b.name == w.link || b.name == uplink {
			continue
		}
		p, early, late := w.send(b.name, b.client, 0)
		reply := p.Reply()
		reply.Out = b.name
		_, back := w.fw.Pass(reply, trace.Forward)
		if stops := slices.Concat(early, late, back); len(stops) > 0 {
			culprit, fix := survey.BlameRule(stops[0])
			w.found(survey.Warning, survey.PortBlocked, fmt.Sprintf("%s isolates %s from %s, so containers there get no answer at mapped ports", culprit, b.name, w.link), fix)
		}
	}
}
