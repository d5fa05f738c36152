package hostnet

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// MainRoute is a route of the host's main table that leads somewhere.
type MainRoute struct {
	To   netip.Prefix
	Link *Device
}

// MainRoutes returns those of both families.
func MainRoutes() ([]MainRoute, error) {
	routes, err := consistent(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var found []MainRoute
	links := map[int]*Device{}
	for _, route := range routes {
		if len(route.MultiPath) > 0 {
			route.LinkIndex = route.MultiPath[0].LinkIndex
		}
		if route.Type != unix.RTN_UNICAST || route.Dst == nil || route.LinkIndex == 0 {
			continue
		}
		if links[route.LinkIndex] == nil {
			if links[route.LinkIndex], err = DeviceAt(route.LinkIndex); err != nil {
				return nil, err
			}
		}
		if to, err := netip.ParsePrefix(route.Dst.String()); err == nil && links[route.LinkIndex] != nil {
			found = append(found, MainRoute{to, links[route.LinkIndex]})
		}
	}
	return found, nil
}

// LinkTo returns the link through which the host reaches addr, or nil.
func LinkTo(addr netip.Addr) *Device {
	routes, err := netlink.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 {
		return nil
	}
	link, _ := DeviceAt(routes[0].LinkIndex) // it has gone meanwhile
	return link
}

// Speed returns what the driver reports, in Mbit/s, or 0 if it reports nothing.
func (d *Device) Speed() int {
	text, _ := os.ReadFile("/sys/class/net/" + d.Name + "/speed") // the read fails on a link without one
	speed, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return max(speed, 0)
}
