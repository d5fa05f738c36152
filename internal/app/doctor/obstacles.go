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
	routing, err := trace.ReadRouting(family)
	x.Failed("read the policy routing", err)
	bridges := clientBridges(x, fw, family)
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			ports := c.PortsAt(addr)
			// Only routing rules can be in the way of an address without ports.
			worthFollowing := len(ports) > 0 || (routing != nil && x.Port == 0)
			if model.FamilyOf(addr) != family || !worthFollowing {
				continue
			}
			w, _ := x.WiringOf(c, addr) // checkRecords reports a lost link.
			if w.Link == nil {
				continue
			}
			for _, p := range ports {
				if !p.HostIP.IsLoopback() {
					way := portWay{Survey: x, fw: fw, c: c, port: p, link: w.Link.Name}
					way.checkClients(bridges)
					way.checkHairpin()
				}
			}
			if routing != nil {
				checkRouting(x, routing, c, addr, w.Link)
			}
		}
	}
}

// clientBridge is a bridge whose containers may be clients of mapped ports.
type clientBridge struct {
	name   string
	client netip.Addr
}

// clientBridges returns the host's bridges. Unless a port is being followed, it leaves
// out those that are sealed on purpose and reach nothing, like Docker's internal ones.
func clientBridges(x *survey.Survey, fw trace.Firewall, family model.Family) (bridges []clientBridge) {
	links, err := rtnl.Host.LinksOfKind("bridge")
	x.Failed("list the host's bridges", err)
	for _, link := range links {
		addrs, _ := rtnl.Host.Addrs(link.Index) // The link may have gone meanwhile.
		own := slices.IndexFunc(addrs, func(a rtnl.Addr) bool { return a.Usable() && model.FamilyOf(a.Addr()) == family })
		if link.Kind != "bridge" || !link.Up || own < 0 {
			continue
		}
		b := clientBridge{name: link.Name, client: trace.Neighbour(addrs[own].Prefix, addrs)}
		outbound := trace.Packet{
			IPv6:     family == model.IPv6,
			In:       b.name,
			Out:      x.Arrival(netip.Addr{}),
			Src:      b.client,
			Dst:      trace.Elsewhere(family),
			Protocol: portmap.TCP,
			Port:     httpsPort,
		}
		_, stops := fw.Pass(outbound, trace.Forward)
		if len(stops) == 0 || x.Port != 0 {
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
	// clients says in words which clients take this way. It is empty if all do.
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

// found reports a finding about this way, unless nothing is meant to use the port.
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
		cause := culprit + " drops clients of mapped ports before they are forwarded"
		w.found(survey.ErrorIf(!stop.Doubtful()), survey.PortBlocked, cause, fix)
	}
	bit := markBit(w.c)
	if p.Mark.Value&bit != 0 && w.fw.Current.Jumps("POSTROUTING", portmap.MasqChain) {
		cause := fmt.Sprintf("%s sets the mark %#x, which asks the port mappings for masquerading, "+
			"so containers do not see their clients' addresses", p.MarkedBy, bit)
		w.found(survey.Warning, survey.MarkConflict, cause, otherMarkBit)
	}
	if len(early)+len(late) > 0 {
		return // Every client is dropped, so a drop of the bridges' clients would be no news.
	}
	for _, b := range bridges {
		if b.name != w.link && b.name != uplink {
			w.checkIsolation(b)
		}
	}
}

// checkIsolation follows a request from a container on another bridge, and the reply.
func (w portWay) checkIsolation(b clientBridge) {
	p, early, late := w.send(b.name, b.client, 0)
	reply := p.Reply()
	reply.Out = b.name
	_, back := w.fw.Pass(reply, trace.Forward)
	stops := slices.Concat(early, late, back)
	if len(stops) == 0 {
		return
	}
	culprit, fix := survey.BlameRule(stops[0])
	cause := fmt.Sprintf("%s isolates %s from %s, so containers there get no answer at mapped ports", culprit, b.name, w.link)
	w.found(survey.Warning, survey.PortBlocked, cause, fix)
}
