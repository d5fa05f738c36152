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
	list, err := consistent(func() ([]netlink.Route, error) { return netlink.RouteList(nil, family) })
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var table model.RouteTable
	for _, route := range list {
		if len(route.MultiPath) > 0 {
			route.LinkIndex = route.MultiPath[0].LinkIndex
		}
		if route.Dst == nil || route.Type != unix.RTN_UNICAST {
			continue
		}
		addr, _ := netip.AddrFromSlice(route.Dst.IP)
		bits, _ := route.Dst.Mask.Size()
		table = append(table, model.TableRoute{Dst: netip.PrefixFrom(addr.Unmap(), bits), Link: route.LinkIndex, Metric: route.Priority})
	}
	slices.SortStableFunc(table, func(a, b model.TableRoute) int { return cmp.Compare(a.Metric, b.Metric) })
	return table, nil
}
