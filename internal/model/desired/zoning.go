package desired

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Zoning returns what firewalld should hold. ours says whether we created a bridge.
func Zoning(s Snapshot, ours func(model.Bridge) bool) model.Zoning {
	wholeSubnets := subnetMembers(zonedSubnets(s, ours))
	members := slices.Concat(wholeSubnets, addressMembers(s, wholeSubnets))
	slices.SortFunc(members, func(a, b model.ZoneMember) int {
		return cmp.Or(a.Prefix.Compare(b.Prefix), cmp.Compare(a.Link, b.Link), cmp.Compare(a.Zone, b.Zone), cmp.Compare(a.By, b.By))
	})
	return model.Zoning{
		Members:  slices.Compact(members),
		Departed: departed(s),
		Open:     openSubnets(s),
		Spans:    spans(s),
	}
}

// subnetMembers returns the subnets that can be put in a zone as a whole.
func subnetMembers(all []zonedSubnet) (members []model.ZoneMember) {
	for _, subnet := range all {
		if by, ok := subnet.binding(all); ok {
			members = append(members, model.ZoneMember{Zone: subnet.zone, Prefix: subnet.prefix, Link: subnet.link, By: by})
		}
	}
	return members
}

// addressMembers returns the running containers that none of the whole subnets puts in their zone.
func addressMembers(s Snapshot, wholeSubnets []model.ZoneMember) (members []model.ZoneMember) {
	for _, rec := range s.In(model.Attached) {
		zone := zoneOf(rec)
		if zone == "" {
			continue
		}
		for _, addr := range rec.Addrs() {
			covers := func(m model.ZoneMember) bool { return m.Zone == zone && m.Prefix.Contains(addr) }
			if !slices.ContainsFunc(wholeSubnets, covers) {
				members = append(members, addressMember(zone, addr))
			}
		}
	}
	return members
}

func addressMember(zone string, addr netip.Addr) model.ZoneMember {
	return model.ZoneMember{Zone: zone, Prefix: model.HostPrefix(addr), By: model.ByAddress}
}

// departed returns the addresses of containers that are being removed, and that the stock plugin
// may have put in a zone. It leaves out an address that has a new owner.
func departed(s Snapshot) (members []model.ZoneMember) {
	running := s.In(model.Attached)
	for _, rec := range s.In(model.Removing) {
		zone := zoneOf(rec)
		if zone == "" || !rec.StockRules {
			continue
		}
		for _, addr := range rec.Addrs() {
			hasNewOwner := slices.ContainsFunc(running, func(next *model.Attachment) bool { return next.Has(addr) })
			if !hasNewOwner {
				members = append(members, addressMember(zone, addr))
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

// binding returns how firewalld can recognise the whole subnet. It returns false if there is no way
// that would not put someone else in the zone too.
func (z zonedSubnet) binding(all []zonedSubnet) (model.Binding, bool) {
	otherZoneInSubnet := slices.ContainsFunc(all, func(o zonedSubnet) bool { return o.zone != z.zone && o.prefix.Overlaps(z.prefix) })
	otherZoneOnLink := slices.ContainsFunc(all, func(o zonedSubnet) bool { return o.zone != z.zone && o.link == z.link })
	switch {
	case z.zone == "" || otherZoneInSubnet:
		return "", false
	case z.ownBridge && !otherZoneOnLink:
		return model.ByLink, true
	case z.exclusive:
		return model.BySubnet, true
	}
	return "", false
}

// zonedSubnets returns the routed subnets of all networks. It goes by the containers' copies of a
// network, so that an edit reaches only later containers. The stored network counts while it has none.
func zonedSubnets(s Snapshot, ours func(model.Bridge) bool) (all []zonedSubnet) {
	for _, n := range s.Networks {
		if !s.Uses(n.Name) {
			all = model.Union(all, zonedSubnetsOf(n, n.Firewalld.Zone, ours)...)
		}
	}
	for _, rec := range s.In(model.Adding, model.Attached) {
		all = model.Union(all, zonedSubnetsOf(rec.Network, zoneOf(rec), ours)...)
	}
	return all
}

func zonedSubnetsOf(n model.Network, zone string, ours func(model.Bridge) bool) (all []zonedSubnet) {
	for _, subnet := range n.Subnets {
		if !subnet.Routed {
			continue
		}
		isOwnBridge := func(b model.Bridge) bool { return b.Name == subnet.Link && ours(b) }
		leasesAll := func(p model.Pool) bool { return p.Dir != "" && p.Ranges.TakeAllOf(subnet.Prefix) }
		all = append(all, zonedSubnet{
			prefix:    subnet.Prefix,
			link:      subnet.Link,
			zone:      zone,
			ownBridge: slices.ContainsFunc(n.Links.Bridges, isOwnBridge),
			exclusive: slices.ContainsFunc(n.Pools, leasesAll),
		})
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
		if stored.Access.Ingress != model.IngressOpen {
			continue
		}
		for _, subnet := range n.Subnets {
			// An earlier release had no Firewalld.Open, and stored a default of "open" as if it were
			// configured. But it had no such default where the stock plugin served the firewall entry,
			// which is where a subnet lacks Outbound. There, "open" must come from the conflist.
			configuredEarlier := subnet.OpenByDefault && !subnet.Outbound
			if subnet.Routed && (stored.Firewalld.Open || configuredEarlier) {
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
