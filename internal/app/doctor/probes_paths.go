package doctor

import (
	"context"
	"math"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/pkg/result"
)

// endpoint is one address of a container, whose paths are being listed.
type endpoint struct {
	*survey.Survey
	c    survey.Container
	addr netip.Addr
	survey.Wiring
	fw trace.Firewall
}

// trialsOf returns a container's paths. Its namespace stays open until done.
func trialsOf(ctx context.Context, x *survey.Survey, c survey.Container) (trials []*trial, done func()) {
	var netns *sandbox.Netns
	for _, addr := range c.Addrs {
		e := endpoint{Survey: x, c: c, addr: addr, fw: x.Firewalls[model.FamilyOf(addr)]}
		var err error
		if e.Wiring, err = x.WiringOf(c, addr); err != nil {
			t := e.trial(ByContainerAddress, netip.AddrPortFrom(addr, 0))
			skip(x, t, err)
			trials = append(trials, t)
			continue
		}
		trials = append(trials, e.fromHost()...)
		for _, t := range e.toGateway() {
			if t.Result == "" && netns == nil && err == nil {
				netns, err = liveness.Open(ctx, e.Sandbox)
			}
			if t.probe.From = netns; t.Result == "" && err != nil {
				skip(x, t, err)
			}
			trials = append(trials, t)
		}
	}
	return trials, netns.Close
}

func (e endpoint) trial(path ProbePath, to netip.AddrPort) *trial {
	t := &trial{container: e.c, probe: trace.Probe{Kind: trace.Connect, To: to},
		Probed: Probed{Network: e.c.Network, ContainerID: e.c.ContainerID, Path: path, To: to.Addr(), Port: to.Port()}}
	if path == ToGatewayFullSize {
		t.probe.Kind = trace.FullPing
	} else if to.Port() == 0 {
		t.probe.Kind = trace.Ping
	}
	if e.c.Record != nil {
		t.Job = e.c.Record.Job
	}
	return t
}

// fromHost returns the paths to each mapped TCP port. An address without one is pinged.
func (e endpoint) fromHost() (trials []*trial) {
	localhost := netip.IPv6Loopback()
	if e.addr.Is4() {
		localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	add := func(path ProbePath, to netip.AddrPort, p survey.Port) {
		if !slices.ContainsFunc(trials, func(t *trial) bool { return t.Path == path && t.probe.To == to }) {
			t := e.trial(path, to)
			t.port = p
			t.Result, t.Note = e.judge(t)
			trials = append(trials, t)
		}
	}
	for _, p := range e.c.Ports {
		if p.Protocol != portmap.TCP || p.To.Addr() != e.addr {
			continue
		}
		// A port with a hostIP is on that address alone.
		switch {
		case p.HostIP.IsLoopback():
			add(ByLocalhost, netip.AddrPortFrom(p.HostIP, p.HostPort), p)
		case p.Specific():
			add(ByHostAddress, netip.AddrPortFrom(p.HostIP, p.HostPort), p)
		default:
			add(ByHostAddress, netip.AddrPortFrom(e.HostAddress(e.addr, e.Link), p.HostPort), p)
			add(ByLocalhost, netip.AddrPortFrom(localhost, p.HostPort), p)
		}
		add(ByContainerAddress, p.To, p)
	}
	if len(trials) == 0 {
		add(ByContainerAddress, netip.AddrPortFrom(e.addr, 0), survey.Port{})
	}
	return trials
}

func (e endpoint) addressOn(link *model.Link) netip.Addr { return survey.AddressOn(link, e.addr) }

// judge returns the result of a path from the host that must not be tried, or "".
func (e endpoint) judge(t *trial) (result trace.Result, note string) {
	mapped := t.Path != ByContainerAddress
	switch {
	case e.Link == nil && e.meantForHost():
		return Astray, "the host has no route to the container"
	case e.Link == nil:
		return Closed, "the host has no way to this " + e.Inside.Kind + " container"
	case mapped && !t.To.IsValid():
		return Skipped, "the host has no address of this family"
	case mapped && !hostnet.IsLocal(t.To):
		return Closed, "the host does not have this hostIP"
	case t.To == netip.IPv6Loopback():
		return Closed, "Linux does not route ::1 off the host"
	case mapped && !e.masquerades() && (t.To.IsLoopback() || e.Peer == nil):
		return Closed, `portmap has "snat": false`
	}
	p := trace.Packet{IPv6: e.addr.Is6(), In: "lo", Out: e.Link.Name, Dst: t.To, Protocol: t.port.Protocol, Port: t.Port, ToHost: mapped}
	query := rtnl.Query{Dst: e.addr, Protocol: p.Protocol.Number(), DstPort: t.port.ContainerPort}
	if mapped {
		if p.Out, p.Src = "lo", t.To; !t.To.IsLoopback() {
			query.Src = t.To
		}
	}
	p, _ = e.fw.Pass(p, trace.Output)
	priority := math.MaxInt
	if mapped {
		priority = trace.MappingPriority(t.port.Backend)
	}
	// Stock portmap, which writes an opaque container's rules, may have a table of its own.
	opaque := e.c.Record != nil && e.c.Record.Ports.Opaque
	if chain := e.fw.Translator(p, priority); chain != "" && (!mapped || !opaque) {
		return Astray, chain + " takes it first"
	}
	if !mapped || t.port.Backend == model.IPTables {
		var end trace.Fate
		p, end = e.fw.Current.Follow(iptables.Chain{Table: "nat", Name: "OUTPUT"}, p)
		own := end.Chain.Name == e.c.ChainName("DN-")
		switch {
		case !own && end.Target == "DNAT":
			return Astray, e.fw.Current.Program + " chain " + end.Chain.String() + " takes it first"
		case mapped && !own && (e.c.Record == nil || opaque) && e.fw.Current.Jumps("OUTPUT", portmap.DNATChain) &&
			e.fw.Current.Jumps(portmap.DNATChain, e.c.ChainName("DN-")):
			return Closed, "portmap's conditions turn the host away"
		}
	}
	query.Mark = p.Mark.Value
	if way, err := rtnl.Lookup(query); err != nil || way.Link != e.Link.Index {
		return Astray, "the host would not send it out of " + e.Link.Name
	}
	return "", ""
}

// meantForHost reports whether the container's network gives the host a way to it.
func (e endpoint) meantForHost() bool {
	if e.c.Record == nil {
		return e.addressOn(e.Peer).IsValid() || (e.Peer != nil && e.addressOn(survey.LinkAt(e.Peer.Master)).IsValid())
	}
	return slices.ContainsFunc(e.c.Record.Network.Subnets, func(s model.Subnet) bool { return s.Prefix.Contains(e.addr) })
}

// masquerades reports whether the port mappings hide clients that the container could
// not answer otherwise.
func (e endpoint) masquerades() bool {
	if rec := e.c.Record; rec != nil {
		return rec.Ports.SNAT != portmap.SNATNone || slices.ContainsFunc(slices.Concat(rec.Network.Subnets, rec.Subnets), func(s model.Subnet) bool {
			return s.Prefix.Contains(e.addr) && s.SNAT != portmap.SNATNone
		})
	}
	return slices.ContainsFunc(e.fw.Current.Rules[iptables.Chain{Table: "nat", Name: e.c.ChainName("DN-")}], func(r trace.Rule) bool { return r.Target != "DNAT" })
}

// toGateway returns the paths from inside the container, less its namespace.
func (e endpoint) toGateway() (trials []*trial) {
	gateway := e.gateway()
	for _, path := range []ProbePath{ToGateway, ToGatewayFullSize} {
		t := e.trial(path, netip.AddrPortFrom(gateway, 0))
		switch {
		case !gateway.IsValid():
			t.Result, t.Note = Skipped, "no gateway is known"
		case e.Link == nil && e.meantForHost():
			t.Result, t.Note = Astray, "the host has no route back"
		case e.Link == nil || !hostnet.IsLocal(gateway):
			t.Result, t.Note = Skipped, "the gateway is not this host"
		default:
			if way, err := rtnl.Lookup(rtnl.Query{Src: gateway, Dst: e.addr}); err != nil || way.Link != e.Link.Index {
				t.Result, t.Note = Astray, "the host would not answer out of "+e.Link.Name
			}
			// Such a ping would only add to the job's count of drops.
			if denial := e.FeatureDropsPing(e.addr, gateway); denial != "" && t.Result == "" {
				t.Result, t.Note = Closed, denial
			}
			t.excuse = e.ignoresPings(gateway)
		}
		trials = append(trials, t)
	}
	return trials
}

// gateway is what the ADD's result said. Stock plugins keep none, so there it is the
// host's address on the container's link.
func (e endpoint) gateway() netip.Addr {
	if e.c.Record == nil {
		return e.addressOn(e.Link)
	}
	if res, err := result.Decode(e.c.Record.Result); err == nil {
		for _, ip := range res.IPs {
			if gateway, _ := netip.AddrFromSlice(ip.Gateway); ip.Address.IP.Equal(e.addr.AsSlice()) {
				return gateway.Unmap()
			}
		}
	}
	return netip.Addr{}
}

// ignoresPings says why the host does not answer the container's pings, if that is its
// operator's choice. Its containers work none the worse for it.
func (e endpoint) ignoresPings(gateway netip.Addr) string {
	key := sysctl.Key("net/ipv6/icmp/echo_ignore_all")
	if gateway.Is4() {
		key = "net/ipv4/icmp_echo_ignore_all"
	}
	if value, _ := key.Get(); value == "1" { // old kernels lack that of IPv6
		return string(key) + " is 1"
	}
	ping := trace.Packet{IPv6: gateway.Is6(), In: e.Link.Name, Src: e.addr, Dst: gateway, ToHost: true}
	if _, stops := e.fw.Pass(ping, trace.Input); len(stops) > 0 {
		culprit, _ := survey.BlameRule(stops[0])
		return culprit + " drops pings"
	}
	return ""
}
