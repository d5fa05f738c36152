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
	defaults := t.defaults(family)
	if len(defaults) == 0 {
		return 0
	}
	return defaults[0].Link
}

func (t RouteTable) defaults(family Family) (defaults RouteTable) {
	for _, route := range t {
		if route.Dst.Bits() == 0 && FamilyOf(route.Dst.Addr()) == family {
			defaults = append(defaults, route)
		}
	}
	return defaults
}

// RepliesThrough reports whether the link is sure to carry replies to unknown
// clients of the family. Among equal default routes the kernel may take any.
func (t RouteTable) RepliesThrough(link int, family Family) bool {
	defaults := t.defaults(family)
	for _, route := range defaults {
		isBest := route.Metric == defaults[0].Metric
		if isBest && route.Link != link {
			return false
		}
	}
	return len(defaults) > 0
}

// SubnetsOnOtherLinks returns the subnets that other links than this one lead to, sorted. own is the
// link's address. Its subnet and the other family are left out.
func (t RouteTable) SubnetsOnOtherLinks(link int, own netip.Prefix) []netip.Prefix {
	var subnets []netip.Prefix
	for _, route := range t {
		dst := route.Dst
		if route.Link == link || dst == own.Masked() {
			continue
		}
		sameFamily := dst.Addr().Is4() == own.Addr().Is4()
		isSubnet := dst.Addr().IsGlobalUnicast() && !dst.IsSingleIP()
		if sameFamily && isSubnet {
			subnets = append(subnets, dst)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}
