package plan

import (
	"net/netip"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// address is one of a container's addresses, with what decides how its traffic is treated.
type address struct {
	// link is nil for an interface that an unknown plugin has made.
	link   *Link
	prefix netip.Prefix
	// gateway is not valid if there is none.
	gateway netip.Addr
	// carriesReplies means that the container's default route leaves through this interface.
	carriesReplies bool
}

// subnet describes the subnet of one address.
func (p *Plan) subnet(a address) model.Subnet {
	l := a.link
	s := model.Subnet{Backend: p.backend, Prefix: a.prefix.Masked(), SNAT: p.snat()}
	switch {
	case l != nil && l.Gateway:
		s = p.routedSubnet(s, a)
	case l != nil && l.HostLink != nil:
		s = p.hostLinkSubnet(s, a)
	default:
		s = p.singleAddressSubnet(s, a)
	}
	if l != nil {
		s.Masquerade, s.NoMasquerade = p.Config.Masquerade.Of(l.Delegate, model.FamilyOf(a.prefix.Addr()))
	}
	if s.Masquerade && p.Config.PrivateByDefault(a.prefix.Masked()) {
		s = p.privateSubnet(s, a)
	}
	if s.SNAT == portmap.SNATNone {
		s.Indirect = false
	}
	return s
}

// routedSubnet completes s for a subnet whose gateway is the host.
func (p *Plan) routedSubnet(s model.Subnet, a address) model.Subnet {
	s.Link = a.link.GatewayLink()
	s.Routed = true
	s.Unmarked = p.unmarked()
	s.Outbound = !p.stockFirewall
	s.OpenByDefault = p.ownFirewall() && p.firewall.Firewall.OpenByDefault
	s.Indirect = !a.carriesReplies
	s.Span = p.Config.SpanAround(a.prefix.Addr())
	if s.Link == "" { // ptp has a link for each container
		s.Siblings = siblingsOf(s.Prefix, a.link.IPAM.Ranges)
	}
	return s.WithAccess(model.Access{})
}

// hostLinkSubnet completes s for a LAN's subnet, which the host reaches through a host-side link.
func (p *Plan) hostLinkSubnet(s model.Subnet, a address) model.Subnet {
	l := a.link
	s.Link = l.HostLink.Name
	s.Indirect = true

	// In these modes a container's packets to the LAN pass the host's netfilter, so clients on the
	// LAN need no masquerading.
	repliesPassHost := (l.Mode == "l3" || l.Mode == "l3s") && a.carriesReplies
	if repliesPassHost && s.SNAT == portmap.SNATHairpin && config.IsLinkName(l.master) {
		s.KeepSourceOn = l.master
		if bit := p.portmap.Portmap.MarkBit; bit != portmap.DefaultMarkBit {
			s.Mark = 1 << bit
		}
	}
	return s
}

// singleAddressSubnet narrows s to the container's own address, since the rest may be a LAN's.
func (p *Plan) singleAddressSubnet(s model.Subnet, a address) model.Subnet {
	s.Peers = s.Prefix
	s.Prefix = model.HostPrefix(a.prefix.Addr())
	l := a.link
	if l == nil || !l.Stock() {
		return s
	}
	repliesPassHost := a.carriesReplies && p.isHostsAddr(a.gateway)
	s.Indirect = !repliesPassHost
	if l.bridge != nil && p.ownFirewall() {
		s.Link = l.Bridge
		s.Outbound = true
		s.Ingress = model.IngressOpen
	}
	return s
}

// privateSubnet closes a masqueraded subnet to routed hosts, if it is this host that routes
// for it. On a bridge without "isGateway" the operator may have given it that role.
func (p *Plan) privateSubnet(s model.Subnet, a address) model.Subnet {
	if s.Routed {
		s.Private = true
		return s
	}
	onPlainBridge := a.link.bridge != nil && a.link.VLAN == 0
	if onPlainBridge && p.isHostsAddr(a.gateway) {
		s.Private = true
		s.Link = a.link.Bridge
	}
	return s
}

func (p *Plan) isHostsAddr(addr netip.Addr) bool { return addr.IsValid() && p.facts.IsLocal(addr) }

// ownFirewall reports whether our rules serve a firewall entry.
func (p *Plan) ownFirewall() bool { return p.firewall != nil && !p.stockFirewall }

// siblingsOf returns the other subnets of the same family among the ranges.
func siblingsOf(subnet netip.Prefix, ranges model.Ranges) (siblings []netip.Prefix) {
	for _, r := range ranges {
		if r.Subnet != subnet && r.Subnet.Addr().Is4() == subnet.Addr().Is4() {
			siblings = model.Union(siblings, r.Subnet)
		}
	}
	return siblings
}
