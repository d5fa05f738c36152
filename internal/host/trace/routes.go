package trace

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
)

// Target is one address of a container.
type Target struct {
	Addr netip.Addr
	// Subnet is what a fix should name, and Link where the main table leads.
	Subnet netip.Prefix
	Link   *model.Link
	// Routed says that the container's own connections pass the host.
	Routed bool
	// Ports are the mappings that lead to Addr.
	Ports []portmap.Mapping
	// Mark is what its hairpin and localhost clients are marked with, if anything.
	Mark uint32
}

// Fault is one way in which packets go astray.
type Fault struct {
	// Broken is false if the clients concerned may well be unwanted.
	Broken           bool
	Cause, What, Fix string
}

// routeCheck is the examination of one target.
type routeCheck struct {
	*Routing
	Target
	firewall Firewall
	faults   []Fault
}

// Check follows the target's requests and replies. The firewall says how they are marked.
func (p *Routing) Check(t Target, firewall Firewall) []Fault {
	c := &routeCheck{Routing: p, Target: t, firewall: firewall}
	// If the host has no way there, every other lookup fails the reverse-path check.
	own, _ := firewall.Pass(Packet{IPv6: t.Addr.Is6(), Out: t.Link.Name, Dst: t.Addr, Protocol: portmap.TCP}, Output)
	if !c.arrives("the host's own connections", rtnl.Query{}, own) {
		return c.faults
	}
	if t.Mark != 0 && len(t.Ports) > 0 {
		c.arrives("clients on localhost or in the subnet", rtnl.Query{}, Packet{Mark: Mark{Value: t.Mark}, MarkedBy: "the port mappings"})
	}
	// Health checks connect to the advertised address, which is then their source too.
	for _, host := range c.advertised() {
		c.arrives("the host's own connections to its address "+host.String(), rtnl.Query{Src: host}, own)
	}
	if t.Routed && forwards(t.Link, p.family) {
		c.outbound()
	}
	for _, o := range p.origins {
		if o.link.Index == t.Link.Index || t.Subnet.Contains(o.client) || !forwards(o.link, p.family) || !forwards(t.Link, p.family) {
			continue
		}
		for _, m := range t.Ports {
			if !m.Specific() || hasAddr(o.link, m.HostIP) {
				c.inbound(o, m)
			}
		}
	}
	return c.faults
}

// advertised returns the host's addresses that the ports are known by.
func (c *routeCheck) advertised() (addrs []netip.Addr) {
	uplink := slices.IndexFunc(c.origins, func(o origin) bool { return o.far() && o.main })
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

// forwards is false where a lookup would fail for that reason alone.
func forwards(link *model.Link, family model.Family) bool {
	value, _ := sysctl.IPv4(link.Name, "forwarding").Get()
	return family == model.IPv6 || value != "0"
}

func hasAddr(link *model.Link, addr netip.Addr) bool {
	addrs, _ := rtnl.Host.UsableAddrs(link.Index) // it has gone meanwhile
	return model.HasAddr(addrs, addr)
}

// lookup returns the packet's way, and whether it leaves on the link. Where its mark is
// in doubt, it does if any mark that a rule asks for would take it there.
func (c *routeCheck) lookup(q rtnl.Query, mark Mark, link *model.Link) (way rtnl.Way, right bool, err error) {
	leaves := func(way rtnl.Way, err error) bool { return err == nil && !way.Local && way.Link == link.Index }
	q.Mark = mark.Value
	way, err = rtnl.Lookup(q)
	return way, leaves(way, err) || slices.ContainsFunc(c.rules, func(r netlink.Rule) bool {
		q.Mark = mark.Value | r.Mark&mark.Unknown
		return q.Mark != mark.Value && leaves(rtnl.Lookup(q))
	}), err
}

// arrives reports whether a packet reaches the target, and notes it if not.
func (c *routeCheck) arrives(what string, q rtnl.Query, p Packet) bool {
	q.Dst = c.Addr
	way, right, err := c.lookup(q, p.Mark, c.Link)
	if !right {
		c.faults = append(c.faults, Fault{Broken: true, What: what + marked(p), Fix: c.addRule("to "+c.Subnet.String(), unix.RT_TABLE_MAIN),
			Cause: fmt.Sprintf("policy routing sends packets for %s %s, and not out of %s", c.Subnet, c.describe(way, err), c.Link.Name)})
	}
	return right
}

func marked(p Packet) string {
	if p.Mark.Value == 0 {
		return ""
	}
	return fmt.Sprintf(", with the mark %#x from %s", p.Mark.Value, p.MarkedBy)
}

// outbound follows the replies to a container's own connection. Where that leaves is
// the operator's choice.
func (c *routeCheck) outbound() {
	const https = 443
	far := Elsewhere(c.family)
	request, _ := c.firewall.Pass(Packet{IPv6: far.Is6(), In: c.Link.Name, Src: c.Addr, Dst: far, Protocol: portmap.TCP, Port: https},
		Arrival, Translated)
	way, err := rtnl.Lookup(rtnl.Query{Src: c.Addr, Dst: far, In: c.Link.Index, Mark: request.Mark.Value})
	out, _ := rtnl.Host.LinkAt(way.Link) // it has gone meanwhile
	if err != nil || way.Local || out == nil || request.Mark.Unknown != 0 || !forwards(out, c.family) {
		return
	}
	request.Out = out.Name
	request, _ = c.firewall.Pass(request, Forward, Departure)
	reply, _ := c.firewall.Pass(request.Reply(), Arrival, Translated)
	c.arrives("replies to outbound connections, on "+out.Name, rtnl.Query{Src: far, In: out.Index}, reply)
}

// inbound follows a client's request to a mapped port, and its reply. Both are routed
// with the container's address, since the reply gets the host's only as it leaves.
func (c *routeCheck) inbound(o origin, m portmap.Mapping) {
	const clientPort = 49152
	host := o.host
	if m.Specific() {
		host = m.HostIP
	}
	request, _ := c.firewall.Arrive(o.link.Name, o.client, netip.AddrPortFrom(host, m.HostPort), netip.AddrPortFrom(c.Addr, m.ContainerPort), m.Protocol, 0)
	sent := request
	sent.Out = c.Link.Name
	sent, _ = c.firewall.Pass(sent, Forward, Departure)
	reply, _ := c.firewall.Pass(sent.Reply(), Arrival, Translated)

	protocol := m.Protocol.Number()
	way, right, err := c.lookup(rtnl.Query{Src: c.Addr, Dst: o.client, In: c.Link.Index, Protocol: protocol, SrcPort: m.ContainerPort, DstPort: clientPort},
		reply.Mark, o.link)
	if right {
		c.arrives(o.String(), rtnl.Query{Src: o.client, In: o.link.Index, Protocol: protocol, SrcPort: clientPort, DstPort: m.ContainerPort}, request)
		return
	}
	// A link on which not even the host's own services could answer serves no clients.
	own, served, ownErr := c.lookup(rtnl.Query{Src: host, Dst: o.client}, Mark{}, o.link)
	if !served && (!o.main || (o.far() && ownErr != nil)) {
		return
	}
	if served {
		o.table = own.Table
	}
	c.faults = append(c.faults, Fault{
		Broken: !o.far() || m.Specific() || (served && o.main), What: "host port " + m.String() + marked(reply), Fix: c.replyFix(o),
		Cause: fmt.Sprintf("policy routing sends the replies of %s to %s %s", c.Subnet, o, c.describe(way, err)),
	})
}

// replyFix returns commands that send replies back the way that their requests came.
// Only a mark on the connection can tell that for a client who may be anywhere.
func (c *routeCheck) replyFix(o origin) string {
	if !o.far() {
		return c.addRule(fmt.Sprintf("from %s to %s", c.Subnet, o.prefix), o.table)
	}
	// Each uplink gets a bit of its own, among high ones that few programs use.
	far := slices.DeleteFunc(slices.Clone(c.origins), func(other origin) bool { return !other.far() })
	bit := uint32(1) << (24 + slices.IndexFunc(far, func(other origin) bool { return other.link == o.link })%8)
	mangle := iptables.Program(c.family) + " -t mangle -A PREROUTING"
	fix := fmt.Sprintf("%s -i %s -m conntrack --ctstate NEW -j CONNMARK --set-xmark %#x/%#[3]x && %[1]s -j CONNMARK --restore-mark --nfmask %#[3]x --ctmask %#[3]x && %s",
		mangle, conflist.Quote(o.link.Name), bit, c.addRule(fmt.Sprintf("from %s fwmark %#x/%#[2]x", c.Subnet, bit), o.table))
	if c.family == model.IPv4 { // or rp_filter looks for the way back without the mark
		fix += " && sysctl -w " + conflist.Quote(string(sysctl.IPv4(o.link.Name, "src_valid_mark"))) + "=1"
	}
	return fix
}
