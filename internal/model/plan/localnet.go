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

// servesLocalhost reports whether the call maps ports that clients on 127.0.0.1 may use. Only then does
// a routed veth get route_localnet, and with it a guard.
func (p *Plan) servesLocalhost() bool { return p.snat() != portmap.SNATNone && len(p.Mappings()) > 0 }

// openRoutedVeths gives route_localnet to those of a running container whose new ports need it.
func (p *Plan) openRoutedVeths(rec *model.Attachment) {
	rec.Interfaces = slices.Clone(rec.Interfaces)
	for i, iface := range rec.Interfaces {
		if iface.IsRouted() && p.servesLocalhost() {
			veth := iface.Veths[0]
			veth.Localnet = true
			rec.Interfaces[i].Veths = []model.Veth{veth}
		}
	}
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

// describeWayTo adds the host's link that leads to one address to the network's Localnet and Guarded,
// where it belongs there. l is nil if an unknown plugin made the address's interface.
func (p *Plan) describeWayTo(rec *model.Attachment, l *Link, addr netip.Prefix) {
	unknownPlugin := l == nil || !l.Stock()
	servesLocalhost := slices.Contains(rec.Ports.Targets, addr) && p.snat() != portmap.SNATNone
	// Gateways and host-side links have their own Localnet fields.
	weMayEnable := servesLocalhost && (unknownPlugin || !l.reachedByHost())
	// The stock plugin takes whichever link the route has, even a tunnel's.
	stockEnables := servesLocalhost && p.stockEnablesLocalnet()
	if !weMayEnable && !stockEnables && !unknownPlugin {
		return
	}
	way := p.facts.LinkTo(addr.Addr())
	if way == nil || way.Name == "lo" {
		return
	}

	n := &rec.Network
	weEnable := weMayEnable && (unknownPlugin || l.needsLocalnetOn(way.Name))
	if weEnable {
		n.Links.Localnet = with(n.Links.Localnet, way.Name)
	}
	if weEnable || stockEnables || way.Kind == "bridge" {
		n.Guarded = withGuard(n.Guarded, way.Name)
	}
}

// stockEnablesLocalnet reports whether the stock portmap plugin turns route_localnet on in this call.
func (p *Plan) stockEnablesLocalnet() bool {
	return p.opaquePorts() || (p.StockWritesPorts() && !p.unmarked())
}

// needsLocalnetOn reports whether the host's link of that name, which has the route to the container,
// must be listed for route_localnet. The entry's own bridge has a Localnet field for that. The parent
// of a macvlan or ipvlan link is of no use, since the kernel passes nothing from it to its children.
func (l *Link) needsLocalnetOn(name string) bool {
	isParent := l.Sibling(l.Type) && name == l.master
	return !isParent && name != l.Bridge
}

// withGuard returns the patterns with one that matches the link of that name.
func withGuard(guarded []model.LinkPattern, name string) []model.LinkPattern {
	if guarded == nil {
		return nil // which stands for every link
	}
	if slices.ContainsFunc(guarded, func(g model.LinkPattern) bool { return g.Matches(name) }) {
		return guarded
	}
	if !config.IsLinkName(name) { // no rule can hold its name
		return with(guarded, model.EveryLink)
	}
	return with(guarded, model.LinkPattern(name))
}

// with returns the list with value in it, and leaves the original as it is.
func with[T comparable](list []T, value T) []T {
	if slices.Contains(list, value) {
		return list
	}
	return append(slices.Clip(list), value)
}
