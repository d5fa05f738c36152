package doctor

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/doctor/trace"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/pkg/portmap"
)

// flow is a kind of connection that the host must forward. A drop policy alone is
// no fault, since our rules usually get round it; only a flow that ends there is.
type flow struct {
	trace.Packet
	network string
	// subnet is what a fix should let pass.
	subnet netip.Prefix
	what   string
	// owner is nil while the network has no containers, and so no accept rules.
	owner *runningContainer
	// port is nil for a container's own connections.
	port *port
}

func (x *exam) flows() (flows []flow) {
	const https = 443
	uplink := x.arrival(netip.Addr{})
	add := func(f flow, addr netip.Addr, link string, to *port) {
		f.Packet = trace.Packet{IPv6: addr.Is6(), In: link, Out: uplink, Src: addr, Protocol: portmap.TCP, Port: https}
		if f.what = "outbound connections"; to != nil {
			f.Packet = trace.Packet{IPv6: addr.Is6(), In: x.arrival(to.HostIP), Out: link, Dst: addr, Protocol: to.Protocol, Port: to.ContainerPort, Mapped: true}
			f.what, f.port = "clients of host port "+to.String(), to
		}
		flows = append(flows, f)
	}
	for i, c := range x.containers {
		for _, addr := range c.addrs {
			f := flow{network: c.Network, owner: &x.containers[i]}
			link := x.linkTo(addr)
			if link == nil {
				continue
			}
			if f.subnet = x.subnetOf(addr); x.Port == 0 && x.routedLink(c, addr) != nil {
				add(f, addr, link.Name, nil)
			}
			for _, port := range c.ports {
				if port.to.Addr() == addr && !port.HostIP.IsLoopback() {
					add(f, addr, link.Name, &port)
				}
			}
		}
	}
	for _, n := range x.networks {
		if x.Port != 0 || slices.ContainsFunc(x.containers, func(c runningContainer) bool { return c.Network == n.cfg.Name }) {
			continue
		}
		for _, pool := range n.Network.Pools {
			for _, r := range pool.Ranges {
				if pool.Routed {
					add(flow{network: n.cfg.Name, subnet: r.Subnet}, r.Last, pool.Link, nil)
				}
			}
		}
	}
	return flows
}

// arrival returns the link on which clients reach one of the host's addresses. For
// any address, or one on a link that leads nowhere, that is the uplink.
func (x *exam) arrival(hostIP netip.Addr) string {
	if x.arrivals == nil {
		x.arrivals = map[netip.Addr]string{}
		if uplink, _ := hostnet.Uplink(); uplink != nil { // checkMTUs reports a failure
			x.arrivals[netip.Addr{}] = uplink.Name
		}
		links, err := net.Interfaces()
		x.failed("list the host's links", err)
		for _, l := range links {
			if link, _ := rtnl.Host.LinkAt(l.Index); link != nil && link.Kind != "dummy" && l.Flags&net.FlagLoopback == 0 {
				addrs, _ := rtnl.Host.UsableAddrs(link.Index) // it has gone meanwhile
				for _, addr := range addrs {
					x.arrivals[addr.Addr()] = link.Name
				}
			}
		}
	}
	return cmp.Or(x.arrivals[hostIP], x.arrivals[netip.Addr{}])
}

// subnetOf returns the subnet around addr if it holds containers alone, and
// otherwise just addr: a fix must not open a LAN.
func (x *exam) subnetOf(addr netip.Addr) netip.Prefix {
	for _, n := range x.descriptions() {
		for _, pool := range n.Pools {
			for _, r := range pool.Ranges {
				if pool.Routed && r.Subnet.Contains(addr) {
					return r.Subnet
				}
			}
		}
	}
	return model.HostPrefix(addr)
}

func (x *exam) checkFlow(f flow, fw trace.Firewall) {
	// An earlier chain may mark the packet for a later one to drop.
	var p trace.Packet
	if f.port != nil {
		p, _ = fw.Arrive(f.In, f.Src, netip.AddrPortFrom(f.port.HostIP, f.port.HostPort), f.port.to, f.Protocol, 0)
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
		if current && (f.owner == nil || (f.owner.record != nil && x.drifted(model.Missing))) {
			continue
		}
		culprit, fix := blameStop(stop, f.subnet, current)
		x.reportDrop(f, culprit, fix, stop.Doubtful())
	}
}

func blameStop(stop trace.Stop, subnet netip.Prefix, current bool) (culprit, fix string) {
	if stop.Ruleset == nil {
		return blameTable(stop.Drop, subnet)
	}
	return blame(stop.Ruleset, stop.Fate, subnet, current)
}

func (x *exam) reportDrop(f flow, culprit, fix string, doubtful bool) {
	if f.port != nil && f.owner.spare(*f.port) {
		return
	}
	if fix == firewalldFix(f.subnet) && x.drifted(model.FirewalldDrift) {
		return // that has been reported, with a better fix
	}
	cause := fmt.Sprintf("%s drops forwarded traffic of %s", culprit, f.subnet)
	if doubtful {
		f.what += ", except from or to places that an earlier rule allows"
	}
	x.report(Finding{Severity: severityIf(!doubtful && f.owner != nil), Code: ForwardDropped, Network: f.network,
		Cause: cause, Details: []string{f.what}, Fix: fix})
}

// blame names the program behind a drop, and its own way to make an exception,
// which survives its reloads.
func blame(r *trace.Ruleset, end trace.Fate, subnet netip.Prefix, current bool) (culprit, fix string) {
	owns := func(prefix string) bool {
		return strings.HasPrefix(end.Chain.Name, prefix) ||
			(end.Spec == "" && slices.ContainsFunc(r.Rules[end.Chain], func(r trace.Rule) bool { return strings.HasPrefix(r.Target, prefix) }))
	}
	culprit = fmt.Sprintf("a rule in %s chain %s", r.Program, end.Chain)
	if end.Spec == "" {
		culprit = fmt.Sprintf("the policy of %s chain %s", r.Program, end.Chain)
	}
	chain := end.Chain
	switch {
	case owns("ufw"):
		return culprit + " (ufw)", fmt.Sprintf("ufw route prepend allow from %s && ufw route prepend allow to %[1]s", subnet)
	case owns("DOCKER"):
		culprit += " (Docker)"
		if user := (iptables.Chain{Table: "filter", Name: "DOCKER-USER"}); r.Listing[user].Policy != "" {
			chain = user
		}
	case owns("FORWARD_ZONES"), owns("FWD"), end.Chain.Name == "FORWARD" && r.Listing[iptables.Chain{Table: "filter", Name: "FORWARD_ZONES"}].Policy != "":
		return culprit + " (firewalld)", firewalldFix(subnet)
	case current && end.Spec != "" && strings.HasSuffix(end.Chain.Name, "-ADMIN"):
		return culprit, "if that is not meant: " + edit(r, "-D", end.Chain, end.Spec)
	}
	return culprit, edit(r, "-I", chain, fmt.Sprintf("-s %s -j ACCEPT", subnet)) + " && " +
		edit(r, "-I", chain, fmt.Sprintf("-d %s -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT", subnet))
}

func blameTable(drop trace.Drop, subnet netip.Prefix) (culprit, fix string) {
	culprit = "a rule in"
	if drop.ByPolicy {
		culprit = "the policy of"
	}
	culprit += fmt.Sprintf(" chain %s of nftables table %s", drop.Chain, drop.Table)
	switch _, name, _ := strings.Cut(drop.Table, " "); {
	case name == "firewalld":
		return culprit + " (firewalld)", firewalldFix(subnet)
	case strings.HasPrefix(name, "docker"):
		culprit += " (Docker)"
	}
	ip := "ip"
	if subnet.Addr().Is6() {
		ip = "ip6"
	}
	return culprit, "nft " + conflist.Quote(fmt.Sprintf(
		"insert rule %s %s %s saddr %s accept; insert rule %[1]s %[2]s %[3]s daddr %[4]s ct state established,related accept; "+
			"insert rule %[1]s %[2]s %[3]s daddr %[4]s ct status dnat accept", drop.Table, drop.Base, ip, subnet))
}

func firewalldFix(subnet netip.Prefix) string {
	return fmt.Sprintf("firewall-cmd --permanent --zone=trusted --add-source=%s && firewall-cmd --reload && %s", subnet, command("repair"))
}
