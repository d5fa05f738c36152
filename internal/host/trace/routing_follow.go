package trace

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Target is one address of a container.
type Target struct {
	Addr netip.Addr
	// Subnet is the containers' subnet around Addr, and Link is where the main table sends it.
	Subnet netip.Prefix
	Link   *model.Link
	// Routed says that the container's own connections pass the host.
	Routed bool
	// Ports are the mappings that lead to Addr.
	Ports []portmap.Mapping
	// Mark is what its hairpin and localhost clients are marked with, if anything.
	Mark uint32
}

// Misroute is one way in which a target's packets go astray.
type Misroute struct {
	// Broken is false if the clients concerned may well be unwanted.
	Broken bool
	// Packets says which packets are concerned, and Way where they go instead.
	Packets, Way string
	// RepliesTo is set if they are the container's replies to those clients. Otherwise they
	// are packets for the container.
	RepliesTo *Origin
}

// routeCheck is the examination of one target.
type routeCheck struct {
	*Routing
	Target
	firewall Firewall
	found    []Misroute
}

// Follow looks up the routes of the target's requests and replies. The firewall says how they are marked.
func (p *Routing) Follow(t Target, firewall Firewall) []Misroute {
	c := &routeCheck{Routing: p, Target: t, firewall: firewall}
	own, _ := firewall.Pass(Packet{IPv6: t.Addr.Is6(), Out: t.Link.Name, Dst: t.Addr, Protocol: portmap.TCP}, Output)
	reached := c.expectArrival("the host's own connections", rtnl.Query{}, own)
	// If the host has no way there, every other lookup fails the reverse-path check.
	if !reached {
		return c.found
	}
	if t.Mark != 0 && len(t.Ports) > 0 {
		hairpin := Packet{Mark: Mark{Value: t.Mark}, MarkedBy: "the port mappings"}
		c.expectArrival("clients on localhost or in the subnet", rtnl.Query{}, hairpin)
	}
	// Health checks connect to the advertised address, which is then their source too.
	for _, host := range c.advertised() {
		c.expectArrival("the host's own connections to its address "+host.String(), rtnl.Query{Src: host}, own)
	}
	if !forwards(t.Link, p.family) {
		return c.found
	}
	if t.Routed {
		c.outbound()
	}
	for _, o := range p.origins {
		amongContainers := o.Link.Index == t.Link.Index || t.Subnet.Contains(o.client)
		if amongContainers || !forwards(o.Link, p.family) {
			continue
		}
		for _, m := range t.Ports {
			if !m.Specific() || hasAddr(o.Link, m.HostIP) {
				c.inbound(o, m)
			}
		}
	}
	return c.found
}

// advertised returns the host's addresses that the ports are known by.
func (c *routeCheck) advertised() (addrs []netip.Addr) {
	uplink := slices.IndexFunc(c.origins, func(o Origin) bool { return o.Far() && o.main })
	for _, m := range c.Ports {
		addr := m.HostIP
		if !m.Specific() && uplink >= 0 {
			addr = c.origins[uplink].host
		}
		if addr.IsGlobalUnicast() && !slices.Contains(addrs, addr) && hostnet.IsLocal(addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// forwards reports whether forwarding is on for a link. Where it is off, the kernel refuses
// every lookup of a forwarded packet, whatever the rules say.
func forwards(link *model.Link, family model.Family) bool {
	value, _ := sysctl.IPv4(link.Name, "forwarding").Get()
	return family == model.IPv6 || value != "0"
}

func hasAddr(link *model.Link, addr netip.Addr) bool {
	addrs, _ := rtnl.Host.UsableAddrs(link.Index) // The link may have gone meanwhile.
	return model.HasAddr(addrs, addr)
}

// lookup returns the packet's way, and whether it leaves on the link. Where bits of its mark
// are unknown, it gets the benefit of the doubt: any mark that a rule asks for may take it there.
func (c *routeCheck) lookup(q rtnl.Query, mark Mark, link *model.Link) (way rtnl.Way, right bool, err error) {
	leaves := func(way rtnl.Way, err error) bool { return err == nil && !way.Local && way.Link == link.Index }
	q.Mark = mark.Value
	way, err = rtnl.Lookup(q)
	if leaves(way, err) {
		return way, true, nil
	}
	for _, rule := range c.rules {
		q.Mark = mark.Value | rule.Mark&mark.Unknown
		if q.Mark != mark.Value && leaves(rtnl.Lookup(q)) {
			return way, true, err
		}
	}
	return way, false, err
}

// expectArrival notes a misroute unless a packet reaches the target. It reports whether it does.
func (c *routeCheck) expectArrival(packets string, q rtnl.Query, p Packet) bool {
	q.Dst = c.Addr
	way, right, err := c.lookup(q, p.Mark, c.Link)
	if !right {
		c.found = append(c.found, Misroute{Broken: true, Packets: packets + marked(p), Way: c.describe(way, err)})
	}
	return right
}

func marked(p Packet) string {
	if p.Mark.Value == 0 {
		return ""
	}
	return fmt.Sprintf(", with the mark %#x from %s", p.Mark.Value, p.MarkedBy)
}

// outbound follows the replies to a container's own connection. On which link that connection
// leaves is the operator's choice, and no fault.
func (c *routeCheck) outbound() {
	const https = 443
	far := Elsewhere(c.family)
	request := Packet{IPv6: far.Is6(), In: c.Link.Name, Src: c.Addr, Dst: far, Protocol: portmap.TCP, Port: https}
	request, _ = c.firewall.Pass(request, Arrival, Translated)
	way, err := rtnl.Lookup(rtnl.Query{Src: c.Addr, Dst: far, In: c.Link.Index, Mark: request.Mark.Value})
	if err != nil || way.Local || request.Mark.Unknown != 0 {
		return
	}
	out, _ := rtnl.Host.LinkAt(way.Link) // The link may have gone meanwhile.
	if out == nil || !forwards(out, c.family) {
		return
	}
	reply := c.replyTo(request, out)
	c.expectArrival("replies to outbound connections, on "+out.Name, rtnl.Query{Src: far, In: out.Index}, reply)
}

// replyTo forwards a request out of a link, and returns the reply with the marks by which it is routed.
func (c *routeCheck) replyTo(request Packet, out *model.Link) Packet {
	request.Out = out.Name
	request, _ = c.firewall.Pass(request, Forward, Departure)
	reply, _ := c.firewall.Pass(request.Reply(), Arrival, Translated)
	return reply
}

// inbound follows a client's request to a mapped port, and its reply. Both are routed
// with the container's address, since the reply gets the host's only as it leaves.
func (c *routeCheck) inbound(o Origin, m portmap.Mapping) {
	const clientPort = 49152
	host := o.host
	if m.Specific() {
		host = m.HostIP
	}
	asked := netip.AddrPortFrom(host, m.HostPort)
	container := netip.AddrPortFrom(c.Addr, m.ContainerPort)
	request, _ := c.firewall.Arrive(o.Link.Name, o.client, asked, container, m.Protocol, 0)
	reply := c.replyTo(request, c.Link)

	protocol := m.Protocol.Number()
	back := rtnl.Query{Src: c.Addr, Dst: o.client, In: c.Link.Index, Protocol: protocol, SrcPort: m.ContainerPort, DstPort: clientPort}
	way, right, err := c.lookup(back, reply.Mark, o.Link)
	if right {
		forth := rtnl.Query{Src: o.client, In: o.Link.Index, Protocol: protocol, SrcPort: clientPort, DstPort: m.ContainerPort}
		c.expectArrival(o.String(), forth, request)
		return
	}
	// If not even the host's own services could answer on this link, it is not meant to have clients.
	own, served, ownErr := c.lookup(rtnl.Query{Src: host, Dst: o.client}, Mark{}, o.Link)
	meantForClients := o.main && (!o.Far() || ownErr == nil)
	if !served && !meantForClients {
		return
	}
	if served {
		o.Table = own.Table
	}
	c.found = append(c.found, Misroute{
		Broken:    !o.Far() || m.Specific() || (served && o.main),
		Packets:   "host port " + m.String() + marked(reply),
		Way:       c.describe(way, err),
		RepliesTo: &o,
	})
}
