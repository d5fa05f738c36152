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
	cfg := p.Config
	n := model.Network{
		Name:        cfg.Name,
		Backend:     p.backend,
		Access:      model.Access{Ingress: cfg.Ingress, AllowFrom: cfg.AllowFrom},
		RefusePorts: cfg.PortConflict == config.Refuse,
		Guarded:     p.guarded(),
		Firewalld:   model.Firewalld{Open: cfg.Ingress == model.IngressOpen},
		Spans:       cfg.Spans,
		Nameserver:  cfg.Nameserver,
		Virtual:     cfg.Virtual,
		Note:        cfg.NetworkNote,
	}
	if p.firewall != nil {
		n.Firewalld.Zone = p.firewall.Firewall.Zone
	}
	if p.KeepsStored() {
		n.Access = p.Stored.Access
		n.Firewalld.Open = p.Stored.Firewalld.Open
	}
	for _, l := range p.Links {
		p.addLink(&n, l)
	}
	if len(n.Chains) == 0 {
		p.addFamily(&n, nil, model.IPv4)
	}
	return n
}

// KeepsStored reports whether the ADD must leave the stored network as it is.
func (p *Plan) KeepsStored() bool { return p.Call.Reattach != nil && p.Stored != nil }

// addLink adds what one interface plugin needs of the host.
func (p *Plan) addLink(n *model.Network, l *Link) {
	if l.bridge != nil {
		n.Links.Bridges = append(n.Links.Bridges, *l.bridge)
	}
	if l.Type == config.TypePTP {
		p.addRouted(n, l)
	}
	if l.HostLink != nil {
		n.Links.HostLinks = append(n.Links.HostLinks, *l.HostLink)
	}
	if len(l.IPAM.Ranges) > 0 {
		n.Pools = append(n.Pools, model.Pool{
			Dir:    l.IPAM.LeaseDir,
			Ranges: l.IPAM.Ranges,
			Link:   cmp.Or(l.GatewayLink(), l.master),
			Routed: l.Gateway,
		})
	}
	familiesKnown := false
	for _, family := range model.Families {
		if l.IPAM.Has(family) {
			familiesKnown = true
			p.addFamily(n, l, family)
		}
	}
	if l.Gateway && l.IPAM.Type != "" && !familiesKnown {
		n.Links.DelegateForwards = true
	}
	n.Subnets = append(n.Subnets, p.certainSubnets(l)...)
}

// certainSubnets returns the shared subnets that a link is sure to have an address in, since
// host-local must use a family's only subnet. IPv4 comes first, as it does in an attachment's copy.
func (p *Plan) certainSubnets(l *Link) (subnets []model.Subnet) {
	if !l.usesHostLocal() || !l.reachedByHost() {
		return nil
	}
	gateways := soleGateways(l.IPAM.Ranges)
	slices.SortFunc(gateways, netip.Prefix.Compare)
	for _, gateway := range gateways {
		i := slices.IndexFunc(l.IPAM.Ranges, func(r model.Range) bool { return r.Gateway == gateway.Addr() })
		at := address{link: l, prefix: l.IPAM.Ranges[i].Subnet, gateway: gateway.Addr(), carriesReplies: true}
		subnets = append(subnets, p.subnet(at))
	}
	return subnets
}

// reachedByHost reports whether we give the host its way to the link, as its gateway or through a
// host-side link.
func (l *Link) reachedByHost() bool { return l.Gateway || l.HostLink != nil }

// addFamily adds the chains and the forwarding that addresses of a family rely on. l is their link,
// and may be nil.
func (p *Plan) addFamily(n *model.Network, l *Link, family model.Family) {
	chains := model.SharedChains{Backend: p.backend, Family: family, MarkBit: portmap.DefaultMarkBit, AdminChain: p.Config.AdminChain}
	if p.portmap != nil {
		chains.MarkBit = p.portmap.Portmap.MarkBit
	}
	if p.firewall != nil {
		chains.AdminChain = p.firewall.Firewall.AdminChain
	}
	n.Chains = model.Union(n.Chains, chains)

	if l == nil {
		return
	}
	forwardsPorts := l.HostLink != nil && p.portmap != nil
	if !l.Gateway && !forwardsPorts {
		return
	}
	if family == model.IPv4 {
		n.Links.Forward4 = true
	} else {
		n.Links.Forward6 = true
	}
}
