package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// network describes what the configuration alone says. Complete adds what only a
// result can tell to the attachment's copy.
func (p *Plan) network() model.Network {
	n := model.Network{
		Name: p.Config.Name, Backend: p.backend, Access: model.Access{Ingress: p.Config.Ingress, AllowFrom: p.Config.AllowFrom},
		RefusePorts: p.Config.PortConflict == config.Refuse, Guarded: p.guarded(), Note: p.Config.NetworkNote,
	}
	if n.Firewalld.Open = p.Config.Ingress == model.IngressOpen; p.firewall != nil {
		n.Firewalld.Zone = p.firewall.Firewall.Zone
	}
	n.Spans = p.Config.Spans
	if p.KeepsStored() {
		n.Access, n.Firewalld.Open = p.Stored.Access, p.Stored.Firewalld.Open
	}
	for _, l := range p.Links {
		if l.bridge != nil {
			n.Links.Bridges = append(n.Links.Bridges, *l.bridge)
		}
		if l.HostLink != nil {
			n.Links.HostLinks = append(n.Links.HostLinks, *l.HostLink)
		}
		if len(l.IPAM.Ranges) > 0 {
			n.Pools = append(n.Pools, model.Pool{
				Dir: l.IPAM.LeaseDir, Ranges: l.IPAM.Ranges, Link: cmp.Or(l.GatewayLink(), l.master), Routed: l.Gateway,
			})
		}
		for _, family := range model.Families {
			if l.IPAM.Has(family) {
				p.needFamily(&n, l, family)
			}
		}
		if l.Gateway && l.IPAM.Type != "" && !l.IPAM.Has(model.IPv4) && !l.IPAM.Has(model.IPv6) {
			n.Links.DelegateForwards = true
		}
		// host-local is sure to use a family's only subnet. IPv4 comes first, as it
		// does in an attachment's copy.
		for _, gateway := range slices.SortedFunc(slices.Values(soleGateways(l.IPAM.Ranges)), netip.Prefix.Compare) {
			i := slices.IndexFunc(l.IPAM.Ranges, func(r model.Range) bool { return r.Gateway == gateway.Addr() })
			if l.IPAM.LeaseDir != "" && (l.Gateway || l.HostLink != nil) {
				n.Subnets = append(n.Subnets, p.subnet(l, l.IPAM.Ranges[i].Subnet, gateway.Addr(), true))
			}
		}
	}
	if len(n.Chains) == 0 {
		p.needFamily(&n, nil, model.IPv4)
	}
	return n
}

// KeepsStored reports whether the ADD must leave the stored network as it is.
func (p *Plan) KeepsStored() bool { return p.Call.Reattach != nil && p.Stored != nil }

// ownFirewall reports whether our rules serve a firewall entry.
func (p *Plan) ownFirewall() bool { return p.firewall != nil && !p.stockFirewall }

// needFamily adds what the addresses of a family on l, which may be nil, rely on.
func (p *Plan) needFamily(n *model.Network, l *Link, family model.Family) {
	chains := model.SharedChains{Backend: p.backend, Family: family, MarkBit: portmap.DefaultMarkBit, AdminChain: p.Config.AdminChain}
	if p.portmap != nil {
		chains.MarkBit = p.portmap.Portmap.MarkBit
	}
	if p.firewall != nil {
		chains.AdminChain = p.firewall.Firewall.AdminChain
	}
	if !slices.Contains(n.Chains, chains) {
		n.Chains = append(n.Chains, chains)
	}
	if l != nil && (l.Gateway || (l.HostLink != nil && p.portmap != nil)) {
		n.Links.Forward4 = n.Links.Forward4 || family == model.IPv4
		n.Links.Forward6 = n.Links.Forward6 || family == model.IPv6
	}
}

// subnet describes the subnet of one address. l is nil for an interface that an
// unknown plugin made. replies says that the container's default route uses it.
func (p *Plan) subnet(l *Link, addr netip.Prefix, gateway netip.Addr, replies bool) model.Subnet {
	s := model.Subnet{Backend: p.backend, Prefix: addr.Masked(), SNAT: p.snat()}
	switch {
	case l != nil && l.Gateway:
		s.Link, s.Routed, s.Unmarked = l.GatewayLink(), true, p.unmarked()
		s.Outbound, s.OpenByDefault, s.Indirect = !p.stockFirewall, p.ownFirewall() && p.firewall.Firewall.OpenByDefault, !replies
		s.Span = p.Config.SpanAround(addr.Addr())
		if s.Link == "" {
			s.Siblings = siblingsOf(s.Prefix, l.IPAM.Ranges)
		}
		s = s.WithAccess(model.Access{})
	case l != nil && l.HostLink != nil:
		s.Link, s.Indirect = l.HostLink.Name, true
		// In these modes a container's packets to the LAN pass the host's netfilter.
		if (l.Mode == "l3" || l.Mode == "l3s") && replies && s.SNAT == portmap.SNATHairpin && config.IsLinkName(l.master) {
			s.KeepSourceOn = l.master
			if bit := p.portmap.Portmap.MarkBit; bit != portmap.DefaultMarkBit {
				s.Mark = 1 << bit
			}
		}
	default:
		s.Peers, s.Prefix = s.Prefix, model.HostPrefix(addr.Addr())
		if l != nil && l.Stock() {
			s.Indirect = !replies || !gateway.IsValid() || !p.facts.IsLocal(gateway)
		}
		if l != nil && l.bridge != nil && p.ownFirewall() {
			s.Link, s.Outbound, s.Ingress = l.Bridge, true, model.IngressOpen
		}
	}
	if l != nil {
		s.Masquerade, s.NoMasquerade = p.Config.Masquerade.Of(l.Delegate, model.FamilyOf(addr.Addr()))
	}
	if s.Masquerade && p.Config.PrivateByDefault(addr.Masked()) {
		p.makePrivate(&s, l, gateway)
	}
	s.Indirect = s.Indirect && s.SNAT != portmap.SNATNone
	return s
}

// makePrivate closes a masqueraded subnet to routed hosts, if it is this host that routes
// for it. On a bridge without "isGateway" the operator may have given it that role.
func (p *Plan) makePrivate(s *model.Subnet, l *Link, gateway netip.Addr) {
	switch {
	case s.Routed:
		s.Private = true
	case l.bridge != nil && l.VLAN == 0 && gateway.IsValid() && p.facts.IsLocal(gateway):
		s.Private, s.Link = true, l.Bridge
	}
}

// siblingsOf returns the other subnets of the same family among the ranges.
func siblingsOf(subnet netip.Prefix, ranges model.Ranges) (siblings []netip.Prefix) {
	for _, r := range ranges {
		if r.Subnet != subnet && r.Subnet.Addr().Is4() == subnet.Addr().Is4() {
			siblings = with(siblings, r.Subnet)
		}
	}
	return siblings
}
