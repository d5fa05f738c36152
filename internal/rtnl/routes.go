package rtnl

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// Routes reads the main table of the calling thread's namespace, since the kernel
// cannot dump routes by ID. family is one of the AF constants.
func Routes(family int) (model.RouteTable, error) {
	return routes(family, func(netip.Prefix) bool { return true })
}

// DefaultRoutes returns at least those of Routes. The kernel lists IPv4 routes by
// address, so the rest of a large table need not be decoded.
func DefaultRoutes(family int) (model.RouteTable, error) {
	return routes(family, func(dst netip.Prefix) bool { return dst.Addr().Is6() || dst.Addr().IsUnspecified() })
}

// routes reads for as long as more is true of the latest route.
func routes(family int, more func(dst netip.Prefix) bool) (model.RouteTable, error) {
	table, err := consistent(func() (table model.RouteTable, err error) {
		err = netlink.RouteListFilteredIter(family, &netlink.Route{}, 0, func(route netlink.Route) bool {
			if len(route.MultiPath) > 0 {
				route.LinkIndex = route.MultiPath[0].LinkIndex
			}
			if route.Dst == nil || route.Type != unix.RTN_UNICAST {
				return true
			}
			addr, _ := netip.AddrFromSlice(route.Dst.IP)
			bits, _ := route.Dst.Mask.Size()
			dst := netip.PrefixFrom(addr.Unmap(), bits)
			table = append(table, model.TableRoute{Dst: dst, Link: route.LinkIndex, Metric: route.Priority})
			return more(dst)
		})
		return table, err
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	slices.SortStableFunc(table, func(a, b model.TableRoute) int { return cmp.Compare(a.Metric, b.Metric) })
	return table, nil
}
