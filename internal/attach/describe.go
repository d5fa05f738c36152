package attach

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sandbox"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/pkg/result"
)

// settle waits until the container's IPv6 addresses work, and adds those that
// it configured by itself to res.
func (p *plan) settle(ctx context.Context, netns *sandbox.Netns, res *current.Result) error {
	for _, l := range p.links {
		static := slices.ContainsFunc(result.Addresses(res, l.name), func(a netip.Prefix) bool { return a.Addr().Is6() })
		if l.slaac == 0 && !static {
			continue
		}
		have, err := netns.Link(l.name)
		at := slices.IndexFunc(res.Interfaces, func(i *current.Interface) bool { return i.Name == l.name && i.Sandbox != "" })
		if have == nil || at < 0 {
			return err
		}
		learned, err := netns.SettleIPv6(ctx, have, l.slaac)
		if err != nil {
			return cnierr.NoAddress.Wrap(err)
		}
		for _, addr := range learned {
			res.IPs = append(res.IPs, &current.IPConfig{Interface: new(at), Address: *model.IPNet(addr)})
		}
	}
	return nil
}

// describe fills in rec from the delegates' result and from what they built.
func (e *Engine) describe(p *plan, rec *ledger.Record, netns *sandbox.Netns, res *current.Result) error {
	rec.Result, rec.Before = config.Marshal(res), nil
	for _, i := range res.Interfaces {
		known := slices.ContainsFunc(rec.Interfaces, func(k ledger.Interface) bool { return k.Name == i.Name })
		if !known && i.Sandbox != "" && len(result.Addresses(res, i.Name)) > 0 {
			rec.Interfaces = append(rec.Interfaces, ledger.Interface{LinkID: model.LinkID{Name: i.Name}})
		}
	}
	for i := range rec.Interfaces {
		iface := &rec.Interfaces[i]
		iface.Addrs = result.Addresses(res, iface.Name)
		have, err := netns.Link(iface.Name)
		if err != nil {
			return err
		}
		if have == nil {
			continue
		}
		iface.LinkID = have.LinkID
		if l := p.link(iface.Name); l != nil {
			if iface.Veths, err = p.portsOf(l, have); err != nil {
				return err
			}
		}
	}
	if err := e.chooseAddress(p, rec); err != nil {
		return err
	}
	return e.describePolicy(p, rec, netns, res)
}

func (e *Engine) chooseAddress(p *plan, rec *ledger.Record) error {
	rec.Advertise = p.advertised()
	expected := p.cfg.Advertise != "" || len(p.links) == 0
	for _, iface := range rec.Interfaces {
		l := p.link(iface.Name)
		if l != nil && len(iface.Addrs) == 0 && l.IPAM.Type != "" {
			return cnierr.NoAddress.Errorf("%s: %s gave %s no address; check its ipam", l.Field, l.Type, iface.Name)
		}
		expected = expected || (l != nil && l.slaac == slaacAsked)
		if p.cfg.Advertise == "" && !rec.Advertised().IsValid() && len(iface.Addrs) > 0 {
			rec.Advertise = iface.Name
		}
	}
	switch {
	case rec.Advertised().IsValid():
	case expected:
		return cnierr.NoAddress.Errorf("the delegates gave %s no address to advertise; give its plugin an ipam, or for SLAAC check the router", rec.Advertise)
	default:
		e.warn(rec, "%s has no IPAM and heard no router, so there is no address to advertise; add an ipam to its plugin", rec.Advertise)
	}
	return nil
}

// portsOf describes the host's end of a veth pair, and for a VLAN the port of
// its gateway.
func (p *plan) portsOf(l *link, have *model.Link) ([]model.Veth, error) {
	if have.Kind != "veth" || (l.bridge == nil && l.Type != config.TypePTP) {
		return nil, nil
	}
	ports := []model.Veth{{Index: have.Parent, Bridge: l.Bridge, Hairpin: l.Hairpin, Isolated: l.Isolated}}
	localnet := p.snat() != portmap.SNATNone
	ports[0].Localnet = localnet && l.bridge == nil
	if l.Gateway && l.VLAN != 0 {
		gateway, err := rtnl.Host.LinkNamed(l.GatewayLink())
		if gateway == nil {
			return nil, err
		}
		ports = append(ports, model.Veth{Index: gateway.Parent, Bridge: l.Bridge}, model.Veth{Index: gateway.Index, Localnet: localnet})
	}
	for i := range ports {
		device, err := rtnl.Host.LinkAt(ports[i].Index)
		if device == nil {
			return nil, err
		}
		ports[i].Name = device.Name
		if l.VLANFiltering && ports[i].Bridge != "" {
			if ports[i].VLANs, err = rtnl.VLANs(device.Index); err != nil {
				return nil, err
			}
		}
	}
	return ports, nil
}

// describePolicy derives the attachment's rules from its addresses.
func (e *Engine) describePolicy(p *plan, rec *ledger.Record, netns *sandbox.Netns, res *current.Result) error {
	routes, err := netns.Routes()
	if err != nil {
		return err
	}
	hostLinks := rec.Network.Host.HostLinks
	rec.Network, rec.Subnets = p.describeNetwork(), nil
	rec.Network.Host.HostLinks = hostLinks // these have their addresses
	p.setPorts(rec)
	p.chooseTargets(rec)
	for _, iface := range rec.Interfaces {
		l := p.link(iface.Name)
		for _, addr := range iface.Addrs {
			gateway := gatewayOf(res, addr)
			p.needFamily(&rec.Network, l, model.FamilyOf(addr.Addr()))
			if l != nil && l.bridge != nil && l.Gateway && l.VLAN == 0 && gateway.IsValid() {
				addGateway(&rec.Network, l.Bridge, netip.PrefixFrom(gateway, addr.Bits()))
			}
			segment := p.segment(l, addr, gateway, routes.RepliesThrough(iface.Index, model.FamilyOf(addr.Addr())))
			if segment.SNAT != portmap.SNATNone && (!segment.Indirect || segment.KeepSourceOn != "") {
				segment.Bypass = routes.Elsewhere(iface.Index, addr)
			}
			switch {
			case !segment.Peers.IsValid():
				if !slices.ContainsFunc(rec.Network.Subnets, segment.Same) {
					rec.Network.Subnets = append(rec.Network.Subnets, segment)
				}
			case segment.Outbound || segment.Masquerade || slices.Contains(rec.Ports.Targets, addr):
				rec.Subnets = append(rec.Subnets, segment)
			}
		}
	}
	e.warnOfPorts(p, rec)
	return nil
}

func (p *plan) chooseTargets(rec *ledger.Record) {
	if len(rec.Ports.Mappings) == 0 {
		return
	}
	order := p.portOrder()
	if p.portmap.IfName == "" {
		order = append(order, rec.Advertise)
	}
	for _, family := range model.Families {
		var candidates []netip.Prefix
		for _, name := range order {
			if i := slices.IndexFunc(rec.Interfaces, func(i ledger.Interface) bool { return i.Name == name }); i >= 0 {
				candidates = append(candidates, rec.Interfaces[i].Addrs...)
			}
		}
		if i := slices.IndexFunc(candidates, func(a netip.Prefix) bool { return model.FamilyOf(a.Addr()) == family }); i >= 0 {
			rec.Ports.Targets = append(rec.Ports.Targets, candidates[i])
		}
	}
}

// segment returns the policy for one address. l is nil for an interface that an
// unknown plugin made. returns says that the container's default route uses it.
func (p *plan) segment(l *link, addr netip.Prefix, gateway netip.Addr, returns bool) model.Subnet {
	s := model.Subnet{Backend: p.backend, Prefix: addr.Masked(), AllowFrom: p.cfg.AllowFrom, SNAT: p.snat()}
	ownFirewall := p.firewall != nil && !p.stockFirewall
	ingress := p.cfg.Ingress
	// A conflist that merely lies in the drop-in's path has not asked for more than
	// stock admits. Nomad opens its own bridge.
	if ownFirewall && (!p.cfg.Stepwise || p.firewall.Firewall.AdminChain == config.NomadAdminChain) {
		ingress = cmp.Or(ingress, model.IngressOpen)
	}
	switch {
	case l != nil && l.Gateway:
		s.Link, s.Routed, s.Unmarked = l.GatewayLink(), true, p.unmarked()
		s.Outbound, s.Ingress, s.Indirect = !p.stockFirewall, ingress, !returns
	case l != nil && l.hostLink != nil:
		s.Link, s.Indirect = l.hostLink.Name, true
		// In these modes a container's packets to the LAN pass the host's netfilter.
		if (l.Mode == "l3" || l.Mode == "l3s") && returns && s.SNAT == portmap.SNATHairpin && config.IsLinkName(l.master) {
			s.KeepSourceOn = l.master
		}
	default:
		s.Peers, s.Prefix = s.Prefix, netip.PrefixFrom(addr.Addr(), addr.Addr().BitLen())
		if l != nil && l.Stock() {
			s.Indirect = !returns || !gateway.IsValid() || !hostnet.IsLocal(gateway)
		}
		if l != nil && l.bridge != nil && ownFirewall {
			s.Link, s.Outbound, s.Ingress = l.Bridge, true, model.IngressOpen
		}
	}
	s.Masquerade = l != nil && l.Masquerade
	s.Indirect = s.Indirect && s.SNAT != portmap.SNATNone
	return s
}

func gatewayOf(res *current.Result, addr netip.Prefix) netip.Addr {
	for _, ip := range res.IPs {
		if ip.Address.IP.Equal(addr.Addr().AsSlice()) {
			gateway, _ := netip.AddrFromSlice(ip.Gateway)
			return gateway.Unmap()
		}
	}
	return netip.Addr{}
}

func addGateway(n *ledger.Network, bridge string, gateway netip.Prefix) {
	for i, b := range n.Host.Bridges {
		if b.Name == bridge && !slices.Contains(b.Gateways, gateway) {
			n.Host.Bridges[i].Gateways = append(slices.Clone(b.Gateways), gateway)
		}
	}
}
