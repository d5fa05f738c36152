package plan

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// guarded returns the host's links that the configuration alone says lead to containers.
func (p *Plan) guarded() []model.LinkPattern {
	links := []model.LinkPattern{} // nil would mean every link
	for _, l := range p.Links {
		switch {
		case l.bridge != nil:
			links = with(links, model.LinkPattern(l.Bridge))
			if l.Gateway {
				links = with(links, model.LinkPattern(l.GatewayLink()))
			}
		case l.HostLink != nil:
			links = with(links, model.LinkPattern(l.HostLink.Name))
		case l.Type == config.TypePTP:
			links = with(links, model.PTPLinks)
		}
	}
	return links
}

// describeLocalnet adds the links that only the host's routes tell of, such as the bridge
// of a plugin that we do not know. Clients on 127.0.0.1 need route_localnet there, and
// whoever turns that on, it needs a guard.
func (p *Plan) describeLocalnet(rec *model.Attachment) {
	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			if addr.Addr().Is4() {
				p.describeWayTo(rec, p.Link(iface.Name), addr)
			}
		}
	}
}

// describeWayTo does so for one address. l is nil if an unknown plugin made its interface.
func (p *Plan) describeWayTo(rec *model.Attachment, l *Link, addr netip.Prefix) {
	unknown := l == nil || !l.Stock()
	localhost := slices.Contains(rec.Ports.Targets, addr) && p.snat() != portmap.SNATNone
	ours := localhost && (unknown || (!l.Gateway && l.HostLink == nil))
	// The stock plugin takes whichever link the route has, even a tunnel's.
	stocks := localhost && (p.opaquePorts() || (p.StockWritesPorts() && !p.unmarked()))
	if !ours && !stocks && !unknown {
		return
	}
	link := p.facts.LinkTo(addr.Addr())
	if link == nil || link.Name == "lo" {
		return
	}
	n := &rec.Network
	// The kernel passes nothing from a parent link to its macvlan or ipvlan links.
	ours = ours && (unknown || !l.Sibling(l.Type) || link.Name != l.master) && (unknown || link.Name != l.Bridge)
	if ours {
		n.Links.Localnet = with(n.Links.Localnet, link.Name)
	}
	switch {
	case !ours && !stocks && link.Kind != "bridge":
	case n.Guarded == nil || slices.ContainsFunc(n.Guarded, func(g model.LinkPattern) bool { return g.Matches(link.Name) }):
	case config.IsLinkName(link.Name):
		n.Guarded = with(n.Guarded, model.LinkPattern(link.Name))
	default: // no rule can hold its name
		n.Guarded = with(n.Guarded, model.EveryLink)
	}
}

// with returns the list with value in it, and leaves the original as it is.
func with[T comparable](list []T, value T) []T {
	if slices.Contains(list, value) {
		return list
	}
	return append(slices.Clip(list), value)
}
