package hostnet

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Table is the unicast routes of a main routing table, lowest metric first.
type Table []tableRoute

type tableRoute struct {
	dst          netip.Prefix
	link, metric int
}

// routes reads the calling thread's table.
func routes(family int) (Table, error) {
	list, err := consistent(func() ([]netlink.Route, error) { return netlink.RouteList(nil, family) })
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var table Table
	for _, route := range list {
		if len(route.MultiPath) > 0 {
			route.LinkIndex = route.MultiPath[0].LinkIndex
		}
		if route.Dst == nil || route.Type != unix.RTN_UNICAST {
			continue
		}
		addr, _ := netip.AddrFromSlice(route.Dst.IP)
		bits, _ := route.Dst.Mask.Size()
		table = append(table, tableRoute{netip.PrefixFrom(addr.Unmap(), bits), route.LinkIndex, route.Priority})
	}
	slices.SortStableFunc(table, func(a, b tableRoute) int { return cmp.Compare(a.metric, b.metric) })
	return table, nil
}

// Default returns the link of the best default route in the family of like, or 0.
func (t Table) Default(like netip.Addr) int {
	for _, route := range t {
		if route.dst.Bits() == 0 && route.dst.Addr().Is4() == like.Is4() {
			return route.link
		}
	}
	return 0
}

// Returns reports whether the link is sure to carry replies to unknown clients in
// the family of like. Among equal default routes the kernel may take any.
func (t Table) Returns(link int, like netip.Addr) bool {
	defaults := slices.DeleteFunc(slices.Clone(t), func(r tableRoute) bool { return r.dst.Bits() != 0 || r.dst.Addr().Is4() != like.Is4() })
	return len(defaults) > 0 && !slices.ContainsFunc(defaults, func(r tableRoute) bool { return r.metric == defaults[0].metric && r.link != link })
}

// Elsewhere returns the subnets in the family of own that other links than this
// one lead to.
func (t Table) Elsewhere(link int, own netip.Prefix) []netip.Prefix {
	var subnets []netip.Prefix
	for _, route := range t {
		dst := route.dst
		if route.link != link && dst.Addr().Is4() == own.Addr().Is4() && dst.Addr().IsGlobalUnicast() &&
			!dst.IsSingleIP() && dst != own.Masked() && !slices.Contains(subnets, dst) {
			subnets = append(subnets, dst)
		}
	}
	return subnets
}

// Uplink returns the link of the host's default route, or nil.
func Uplink() (*Device, error) {
	for _, family := range []struct {
		number int
		like   netip.Addr
	}{{unix.AF_INET, netip.IPv4Unspecified()}, {unix.AF_INET6, netip.IPv6Unspecified()}} {
		table, err := routes(family.number)
		if err != nil {
			return nil, err
		}
		if index := table.Default(family.like); index != 0 {
			return DeviceAt(index)
		}
	}
	return nil, nil
}
