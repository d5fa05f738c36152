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
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// endpoint is one address of a container, whose paths are being listed.
type endpoint struct {
	*survey.Survey
	c    survey.Container
	addr netip.Addr
	survey.Wiring
	fw trace.Firewall
}

// trialsOf returns a container's paths. Its namespace stays open until done is called.
func trialsOf(ctx context.Context, x *survey.Survey, c survey.Container) (trials []*trial, done func()) {
	var netns *sandbox.Netns
	for _, addr := range c.Addrs {
		wiring, err := x.WiringOf(c, addr)
		e := endpoint{Survey: x, c: c, addr: addr, Wiring: wiring, fw: x.Firewalls[model.FamilyOf(addr)]}
		if err != nil {
			t := e.trial(ByContainerAddress, netip.AddrPortFrom(addr, 0))
			skip(x, t, err)
			trials = append(trials, t)
			continue
		}
		trials = append(trials, e.fromHost()...)
		for _, t := range e.toGateway() {
			trials = append(trials, t)
			if t.Result != "" {
				continue
			}
			// The namespace is opened only once a packet has to be sent from it.
			if netns == nil && err == nil {
				netns, err = liveness.Open(ctx, e.Sandbox)
			}
			t.probe.From = netns
			if err != nil {
				skip(x, t, err)
			}
		}
	}
	return trials, netns.Close
}

func (e endpoint) trial(path ProbePath, to netip.AddrPort) *trial {
	t := &trial{
		Probed:    Probed{Network: e.c.Network, ContainerID: e.c.ContainerID, Path: path, To: to.Addr(), Port: to.Port()},
		probe:     trace.Probe{Kind: trace.Connect, To: to},
		container: e.c,
	}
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
	loopback := netip.IPv6Loopback()
	if e.addr.Is4() {
		loopback = localhost
	}
	add := func(path ProbePath, to netip.AddrPort, p survey.Port) {
		if !slices.ContainsFunc(trials, func(t *trial) bool { return t.Path == path && t.probe.To == to }) {
			t := e.trial(path, to)
			t.port = p
			t.Result, t.Note = e.judge(t)
			trials = append(trials, t)
		}
	}
	for _, p := range e.c.PortsAt(e.addr) {
		if p.Protocol != portmap.TCP {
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
			add(ByLocalhost, netip.AddrPortFrom(loopback, p.HostPort), p)
		}
		add(ByContainerAddress, p.To, p)
	}
	if len(trials) == 0 {
		add(ByContainerAddress, netip.AddrPortFrom(e.addr, 0), survey.Port{})
	}
	return trials
}

// judge returns the result of a path from the host that must not be tried, or "" if it may be.
// A probe is sent only if it is certain to stay on this host and to go to this container.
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
	return e.judgeByRules(t, mapped)
}

// judgeByRules simulates the packet's way through the chains that translate it, and looks up its route.
func (e endpoint) judgeByRules(t *trial, mapped bool) (result trace.Result, note string) {
	p := trace.Packet{IPv6: e.addr.Is6(), In: "lo", Out: e.Link.Name, Dst: t.To, Protocol: t.port.Protocol, Port: t.Port, ToHost: mapped}
	query := rtnl.Query{Dst: e.addr, Protocol: p.Protocol.Number(), DstPort: t.port.ContainerPort}
	// Any chain that translates can take a packet for the container's own address. One for a
	// mapped port can be taken only before the port mappings.
	priority := math.MaxInt
	if mapped {
		priority = trace.MappingPriority(t.port.Backend)
		p.Out, p.Src = "lo", t.To
		if !t.To.IsLoopback() {
			query.Src = t.To
		}
	}
	p, _ = e.fw.Pass(p, trace.Output)
	rival := e.fw.Translator(p, priority)
	mayBePortmap := mapped && e.c.HasOpaquePorts()
	if rival != "" && !mayBePortmap {
		return Astray, rival + " takes it first"
	}
	if !mapped || t.port.Backend == model.IPTables {
		var end trace.Fate
		p, end = e.fw.Current.Follow(natOutput, p)
		own := end.Chain.Name == e.c.ChainName("DN-")
		switch {
		case !own && end.Target == "DNAT":
			return Astray, e.fw.Current.Program + " chain " + end.Chain.String() + " takes it first"
		case !own && mapped && e.hasIntactStockJumps():
			return Closed, "portmap's conditions turn the host away"
		}
	}
	query.Mark = p.Mark.Value
	if !e.routesToContainer(query) {
		return Astray, "the host would not send it out of " + e.Link.Name
	}
	return "", ""
}

// hasIntactStockJumps reports whether stock portmap wrote the container's rules, and the jumps
// from the output hook to them are in place. Only the conditions on a jump can then stop a packet.
func (e endpoint) hasIntactStockJumps() bool {
	byStock := e.c.Record == nil || e.c.HasOpaquePorts()
	rules := e.fw.Current
	return byStock && rules.Jumps(natOutput.Name, portmap.DNATChain) && rules.Jumps(portmap.DNATChain, e.c.ChainName("DN-"))
}

func (e endpoint) routesToContainer(query rtnl.Query) bool {
	way, err := rtnl.Lookup(query)
	return err == nil && way.Link == e.Link.Index
}

// meantForHost reports whether the container's network gives the host a way to it.
func (e endpoint) meantForHost() bool {
	if rec := e.c.Record; rec != nil {
		return slices.ContainsFunc(rec.Network.Subnets, func(s model.Subnet) bool { return s.Prefix.Contains(e.addr) })
	}
	if e.Peer == nil {
		return false
	}
	// The stock plugins give the host an address on the veth, or on its bridge.
	bridge := survey.LinkAt(e.Peer.Master)
	return survey.AddressOn(e.Peer, e.addr).IsValid() || survey.AddressOn(bridge, e.addr).IsValid()
}

// masquerades reports whether the port mappings hide clients that the container could
// not answer otherwise.
func (e endpoint) masquerades() bool {
	rec := e.c.Record
	if rec == nil {
		// Stock portmap writes only DNAT rules if it has "snat": false.
		rules := e.fw.Current.Rules[iptables.Chain{Table: "nat", Name: e.c.ChainName("DN-")}]
		return slices.ContainsFunc(rules, func(r trace.Rule) bool { return r.Target != "DNAT" })
	}
	if rec.Ports.SNAT != portmap.SNATNone {
		return true
	}
	return slices.ContainsFunc(slices.Concat(rec.Network.Subnets, rec.Subnets), func(s model.Subnet) bool {
		return s.Prefix.Contains(e.addr) && s.SNAT != portmap.SNATNone
	})
}
