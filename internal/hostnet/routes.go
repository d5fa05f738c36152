package hostnet

import (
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
	table, err := routes(unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	var found []MainRoute
	links := map[int]*Device{}
	for _, route := range table {
		if route.link != 0 && links[route.link] == nil {
			if links[route.link], err = DeviceAt(route.link); err != nil {
				return nil, err
			}
		}
		if link := links[route.link]; link != nil {
			found = append(found, MainRoute{route.dst, link})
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
