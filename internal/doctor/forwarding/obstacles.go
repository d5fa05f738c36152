package forwarding

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/doctor/blame"
	"nomad-bridge-cni/internal/doctor/finding"
	"nomad-bridge-cni/internal/doctor/routing"
	"nomad-bridge-cni/internal/doctor/survey"
	"nomad-bridge-cni/internal/doctor/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/pkg/portmap"
)

// CheckObstacles finds what other programs have put in the ports' way, besides a drop
// of all forwarding: routing rules, early drops, isolation and marks.
func CheckObstacles(x *survey.Survey, family model.Family) {
	fw := x.Firewalls[family]
	policy, err := routing.Read(family)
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
			target := routing.Target{Addr: addr, Subnet: x.SubnetOf(addr), Link: w.Link, Routed: x.RoutedLink(c, addr) != nil}
			for _, p := range ports {
				target.Ports, target.Mark = append(target.Ports, p.Mapping), hairpinMark(c, p)
				way := portWay{x, fw, c, p, w.Link.Name}
				if !p.HostIP.IsLoopback() {
					way.checkClients(bridges)
				}
				way.checkHairpin()
			}
			if policy == nil {
				continue
			}
			for _, fault := range policy.Check(target, fw) {
				x.Report(finding.Finding{Severity: finding.ErrorIf(fault.Broken), Code: finding.RouteWrong, Network: c.Network, Cause: fault.Cause, Details: []string{fault.What}, Fix: fault.Fix})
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
		b := clientBridge{link.Name, routing.Neighbour(addrs[own].Prefix, addrs)}
		_, sealed := fw.Pass(trace.Packet{IPv6: family == model.IPv6, In: b.name, Out: x.Arrival(netip.Addr{}), Src: b.client,
			Dst: routing.Elsewhere(family), Protocol: portmap.TCP, Port: https}, trace.Forward)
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
}

// send returns a client's packet as it leaves for the container, and the drops on its
// way: before the routing decision, and after. mark is set along with the translation.
func (w portWay) send(from string, client netip.Addr, mark uint32) (p trace.Packet, early, late []trace.Stop) {
	p, early = w.fw.Arrive(from, client, netip.AddrPortFrom(w.port.HostIP, w.port.HostPort), w.port.To, w.port.Protocol, mark)
	p.Out = w.link
	p, late = w.fw.Pass(p, trace.Forward, trace.Departure)
	return p, early, late
}

func (w portWay) found(severity finding.Severity, code finding.Code, cause, fix string) {
	if !w.c.Spare(w.port) {
		w.Report(finding.Finding{Severity: severity, Code: code, Network: w.c.Network, Cause: cause, Fix: fix, Details: []string{fmt.Sprintf("%s of %s", w.port, w.c)}})
	}
}

// checkClients follows clients from outside, and from the host's other bridges.
func (w portWay) checkClients(bridges []clientBridge) {
	uplink := w.Arrival(w.port.HostIP)
	p, early, late := w.send(uplink, netip.Addr{}, 0)
	for _, stop := range early {
		culprit, fix := blame.Rule(stop)
		w.found(finding.ErrorIf(!stop.Doubtful()), finding.PortBlocked, culprit+" drops clients of mapped ports before they are forwarded", fix)
	}
	if bit := markBit(w.c); p.Mark.Value&bit != 0 && w.fw.Current.Jumps("POSTROUTING", portmap.MasqChain) {
		w.found(finding.Warning, finding.MarkConflict, fmt.Sprintf("%s sets the mark %#x, which asks the port mappings for masquerading, so containers "+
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
			culprit, fix := blame.Rule(stops[0])
			w.found(finding.Warning, finding.PortBlocked, fmt.Sprintf("%s isolates %s from %s, so containers there get no answer at mapped ports", culprit, b.name, w.link), fix)
		}
	}
}

const otherMarkBit = `give that rule another bit, or set "markMasqBit" on every portmap entry to one that is free and restart the allocations`

// checkHairpin finds what other rules make of the mark on a port's nearest clients.
func (w portWay) checkHairpin() {
	mark := hairpinMark(w.c, w.port)
	if mark == 0 {
		return
	}
	p, early, late := w.send(w.link, w.port.To.Addr(), mark)
	if (p.Mark.Value|p.Mark.Unknown)&mark == 0 {
		w.found(finding.Error, finding.MarkConflict, fmt.Sprintf("%s clears the mark %#x, without which mapped ports do not answer the containers' own subnet or localhost", p.MarkedBy, mark),
			fmt.Sprintf(`make that rule keep the bit, with a mask such as %#x, or set "backend": "nftables", which needs no mark`, ^mark))
	}
	if stops := slices.Concat(early, late); len(stops) > 0 {
		if _, early, late := w.send(w.link, w.port.To.Addr(), 0); len(early)+len(late) == 0 {
			culprit, _ := blame.Rule(stops[0])
			w.found(finding.Error, finding.MarkConflict, fmt.Sprintf("%s drops packets with the mark %#x, which the port mappings put on clients in the containers' own subnet",
				culprit, mark), otherMarkBit)
		}
	}
}
