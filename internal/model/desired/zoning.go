package desired

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Zoning returns what firewalld should hold. ours says whether we created a bridge.
func Zoning(s Snapshot, ours func(model.Bridge) bool) (z model.Zoning) {
	all := zonedSubnets(s, ours)
	agree := func(zone string, on func(zonedSubnet) bool) bool {
		return !slices.ContainsFunc(all, func(o zonedSubnet) bool { return o.zone != zone && on(o) })
	}
	for _, subnet := range all {
		member := model.ZoneMember{Zone: subnet.zone, Prefix: subnet.prefix, Link: subnet.link, By: model.BySubnet}
		if subnet.zone == "" || !agree(subnet.zone, func(o zonedSubnet) bool { return o.prefix.Overlaps(subnet.prefix) }) {
			continue
		}
		if subnet.ownBridge && agree(subnet.zone, func(o zonedSubnet) bool { return o.link == subnet.link }) {
			member.By = model.ByLink
		} else if !subnet.exclusive {
			continue
		}
		z.Members = append(z.Members, member)
	}
	whole := z.Members
	for _, rec := range s.In(model.Attached) {
		zone := zoneOf(rec)
		for _, addr := range rec.Addrs() {
			if zone != "" && !slices.ContainsFunc(whole, func(m model.ZoneMember) bool { return m.Zone == zone && m.Prefix.Contains(addr) }) {
				z.Members = append(z.Members, model.ZoneMember{Zone: zone, Prefix: model.HostPrefix(addr), By: model.ByAddress})
			}
		}
	}
	slices.SortFunc(z.Members, func(a, b model.ZoneMember) int {
		return cmp.Or(a.Prefix.Compare(b.Prefix), cmp.Compare(a.Link, b.Link), cmp.Compare(a.Zone, b.Zone), cmp.Compare(a.By, b.By))
	})
	z.Members, z.Departed, z.Open = slices.Compact(z.Members), departed(s), openSubnets(s)
	z.Spans = spans(s)
	return z
}

// departed leaves out an address that has a new owner.
func departed(s Snapshot) (members []model.ZoneMember) {
	running := s.In(model.Attached)
	for _, rec := range s.In(model.Removing) {
		zone := zoneOf(rec)
		for _, addr := range rec.Addrs() {
			if zone != "" && rec.StockRules && !slices.ContainsFunc(running, func(heir *model.Attachment) bool { return heir.Has(addr) }) {
				members = append(members, model.ZoneMember{Zone: zone, Prefix: model.HostPrefix(addr), By: model.ByAddress})
			}
		}
	}
	return members
}

// zonedSubnet is a subnet whose gateway is the host, and the zone that some of its
// containers belong in, if any.
type zonedSubnet struct {
	prefix     netip.Prefix
	link, zone string
	ownBridge  bool
	// exclusive says that this host leases all of the subnet. The rest of any other may
	// be the LAN's, or another node's.
	exclusive bool
}

// zonedSubnets goes by the containers' copies of a network, so that an edit reaches
// only later containers, and by the stored network while it has none.
func zonedSubnets(s Snapshot, ours func(model.Bridge) bool) (all []zonedSubnet) {
	add := func(n model.Network, zone string) {
		for _, subnet := range n.Subnets {
			if subnet.Routed {
				own := slices.ContainsFunc(n.Links.Bridges, func(b model.Bridge) bool { return b.Name == subnet.Link && ours(b) })
				exclusive := slices.ContainsFunc(n.Pools, func(p model.Pool) bool { return p.Dir != "" && p.Ranges.TakeAllOf(subnet.Prefix) })
				all = model.Union(all, zonedSubnet{subnet.Prefix, subnet.Link, zone, own, exclusive})
			}
		}
	}
	for _, n := range s.Networks {
		if !s.Uses(n.Name) {
			add(n, n.Firewalld.Zone)
		}
	}
	for _, rec := range s.In(model.Adding, model.Attached) {
		add(rec.Network, zoneOf(rec))
	}
	return all
}

// zoneOf returns a container's zone. In a record of an earlier release, only the call
// of the stock firewall plugin tells.
func zoneOf(rec *model.Attachment) string {
	zone := rec.Network.Firewalld.Zone
	for _, step := range rec.Steps {
		if zone == "" && step.Type == config.TypeFirewall {
			entry, _ := config.ParseObject(step.Config) // it was checked before it was stored
			zone = config.FirewalldZone(entry)
		}
	}
	return zone
}

// openSubnets returns the routed subnets of the networks that say "ingress": "open".
func openSubnets(s Snapshot) (open []netip.Prefix) {
	for _, n := range s.InForce() {
		stored := cmp.Or(s.Network(n.Name), &n)
		for _, subnet := range n.Subnets {
			// An earlier release stored a default of "open" as if it were configured. It
			// had no such default where the stock plugin served the firewall entry.
			configured := stored.Firewalld.Open || (subnet.OpenByDefault && !subnet.Outbound)
			if subnet.Routed && configured && stored.Access.Ingress == model.IngressOpen {
				open = model.Union(open, subnet.Prefix)
			}
		}
	}
	slices.SortFunc(open, netip.Prefix.Compare)
	return open
}

// spans returns this host's subnets in networks that go on to other hosts, sorted.
func spans(s Snapshot) (all []model.Span) {
	for _, n := range s.InForce() {
		for _, subnet := range n.Subnets {
			if subnet.Span.IsValid() {
				all = model.Union(all, model.Span{Whole: subnet.Span, Own: subnet.Prefix})
			}
		}
	}
	slices.SortFunc(all, func(a, b model.Span) int { return cmp.Or(a.Own.Compare(b.Own), a.Whole.Compare(b.Whole)) })
	return all
}
