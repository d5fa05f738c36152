package model

import (
	"net/netip"
	"slices"
)

// RouteTable is the unicast routes of a main routing table, lowest metric first.
type RouteTable []TableRoute

// TableRoute is one route. Link is an index.
type TableRoute struct {
	Dst          netip.Prefix
	Link, Metric int
}

// Default returns the link of the family's best default route, or 0.
func (t RouteTable) Default(family Family) int {
	if defaults := t.defaults(family); len(defaults) > 0 {
		return defaults[0].Link
	}
	return 0
}

func (t RouteTable) defaults(family Family) RouteTable {
	return slices.DeleteFunc(slices.Clone(t), func(r TableRoute) bool { return r.Dst.Bits() != 0 || FamilyOf(r.Dst.Addr()) != family })
}

// RepliesThrough reports whether the link is sure to carry replies to unknown
// clients of the family. Among equal default routes the kernel may take any.
func (t RouteTable) RepliesThrough(link int, family Family) bool {
	defaults := t.defaults(family)
	return len(defaults) > 0 && !slices.ContainsFunc(defaults, func(r TableRoute) bool { return r.Metric == defaults[0].Metric && r.Link != link })
}

// SubnetsOnOtherLinks returns the subnets in the family of own that other links than this
// one lead to, sorted.
func (t RouteTable) SubnetsOnOtherLinks(link int, own netip.Prefix) []netip.Prefix {
	var subnets []netip.Prefix
	for _, route := range t {
		dst := route.Dst
		if route.Link != link && dst.Addr().Is4() == own.Addr().Is4() && dst.Addr().IsGlobalUnicast() && !dst.IsSingleIP() && dst != own.Masked() {
			subnets = append(subnets, dst)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}
