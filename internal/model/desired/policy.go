package desired

import (
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// DomainOf returns the policy domain that a network is in, or nil.
func (s Snapshot) DomainOf(network string) *model.StoredDomain {
	if i := slices.IndexFunc(s.Domains, func(d model.StoredDomain) bool { return d.Network(network) != nil }); i >= 0 {
		return &s.Domains[i]
	}
	return nil
}

// Scopes returns what each domain asks of the firewall.
func (s Snapshot) Scopes() (scopes []model.Domain) {
	for _, d := range s.Domains {
		scope := s.ScopeOf(d)
		for _, rec := range s.In(model.Attached) {
			if d.Network(rec.Network.Name) != nil && slices.ContainsFunc(rec.Addrs(), scope.Covers) {
				scope.Members = append(scope.Members, rec.Member())
			}
		}
		for _, n := range d.Networks {
			for _, m := range n.Unrecorded {
				if m.Network = n.Name; !s.Records(m) && !slices.ContainsFunc(scope.Members, m.Overlaps) {
					scope.Members = append(scope.Members, m)
				}
			}
		}
		scope.Remote = s.clustersOf(d)
		s.withhold(scope)
		scopes = append(scopes, scope)
	}
	return scopes
}

// Records reports whether a record has any of a member's addresses or veths.
func (s Snapshot) Records(m model.Member) bool {
	return slices.ContainsFunc(s.Attachments, func(rec *model.Attachment) bool { return rec.Member().Overlaps(m) })
}

// ScopeOf returns a domain's links and subnets, without its members.
func (s Snapshot) ScopeOf(d model.StoredDomain) model.Domain {
	scope := model.Domain{File: d.File, Text: d.Text, Index: d.Index}
	for _, n := range s.InForce() {
		for _, pool := range n.Pools {
			if d.Network(n.Name) == nil || !pool.Routed {
				continue
			}
			for _, r := range pool.Ranges {
				scope.Families = union(scope.Families, model.FamilyOf(r.Gateway))
				scope.Subnets, scope.Gateways = union(scope.Subnets, r.Subnet), union(scope.Gateways, r.Gateway)
				if pool.Link == "" {
					scope.PTP = union(scope.PTP, r.Subnet)
				} else {
					scope.Bridges = union(scope.Bridges, pool.Link)
				}
			}
		}
	}
	slices.Sort(scope.Families)
	slices.Sort(scope.Bridges)
	slices.SortFunc(scope.Gateways, netip.Addr.Compare)
	slices.SortFunc(scope.Subnets, netip.Prefix.Compare)
	slices.SortFunc(scope.PTP, netip.Prefix.Compare)
	return scope
}

// CheckDomains fails if a network that is under a policy shares a bridge or a subnet with
// one that is under another, or that has containers and is under none. Only conflicts
// with the named network count. It also fails if no policy could hold on that network.
func (s Snapshot) CheckDomains(name string) error {
	if len(s.Domains) == 0 {
		return nil
	}
	own := s.DomainOf(name)
	if n := s.Network(name); own != nil && n != nil && !routesAll(*n) {
		return cnierr.Config.Errorf(`policyFile: network %s is not a bridge or ptp network that this host routes, with host-local addresses and no VLAN; `+
			"make it one, or remove the key and run `policy apply`", name)
	}
	ours := slices.DeleteFunc(s.InForce(), func(n model.Network) bool { return n.Name != name || (own == nil && !s.Uses(name)) })
	ours = slices.CompactFunc(ours, sameLinks)
	for _, other := range slices.CompactFunc(s.InForce(), sameLinks) {
		theirs := s.DomainOf(other.Name)
		if theirs != own && slices.ContainsFunc(ours, func(n model.Network) bool { return share(n, other) }) && (theirs != nil || s.Uses(other.Name)) {
			return cnierr.Config.Errorf(`networks %s and %s share a bridge or a subnet but differ in "policyFile"; `+
				"give both the same file and run `policy apply`, or give each its own bridge and subnet", name, other.Name)
		}
	}
	return nil
}

// routesAll reports whether all of a network's pools are behind its bridges or on veths.
func routesAll(n model.Network) bool {
	return len(n.Pools) > 0 && !slices.ContainsFunc(n.Pools, func(pool model.Pool) bool {
		return !pool.Routed || (pool.Link != "" && !slices.ContainsFunc(n.Links.Bridges, func(b model.Bridge) bool { return b.Name == pool.Link }))
	})
}

func sameLinks(a, b model.Network) bool {
	return a.Name == b.Name && reflect.DeepEqual(a.Pools, b.Pools) && reflect.DeepEqual(a.Links.Bridges, b.Links.Bridges)
}

// share reports whether two networks have a bridge or a part of a subnet in common.
func share(a, b model.Network) bool {
	for _, bridge := range a.Links.Bridges {
		if slices.ContainsFunc(b.Links.Bridges, func(o model.Bridge) bool { return o.Name == bridge.Name }) {
			return true
		}
	}
	return slices.ContainsFunc(subnetsOf(a), func(subnet netip.Prefix) bool { return slices.ContainsFunc(subnetsOf(b), subnet.Overlaps) })
}

func subnetsOf(n model.Network) (subnets []netip.Prefix) {
	for _, pool := range n.Pools {
		for _, r := range pool.Ranges {
			subnets = append(subnets, r.Subnet)
		}
	}
	return subnets
}
