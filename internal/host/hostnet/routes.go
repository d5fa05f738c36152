package hostnet

import (
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// MainRoute is a route of the host's main table that leads somewhere.
type MainRoute struct {
	To   netip.Prefix
	Link *model.Link
}

// MainRoutes returns those of both families.
func MainRoutes() ([]MainRoute, error) {
	table, err := rtnl.Routes(unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	var found []MainRoute
	links := map[int]*model.Link{}
	for _, route := range table {
		if route.Link != 0 && links[route.Link] == nil {
			links[route.Link], err = rtnl.Host.LinkAt(route.Link)
			if err != nil {
				return nil, err
			}
		}
		if link := links[route.Link]; link != nil {
			found = append(found, MainRoute{route.Dst, link})
		}
	}
	return found, nil
}

// LinkTo returns the link through which the host reaches addr, or nil.
func LinkTo(addr netip.Addr) *model.Link {
	routes, err := netlink.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 {
		return nil
	}
	link, _ := rtnl.Host.LinkAt(routes[0].LinkIndex) // It fails if the link has gone meanwhile.
	return link
}

// Speed returns what the driver reports, in Mbit/s, or 0 if it reports nothing.
func Speed(d *model.Link) int {
	text, _ := os.ReadFile("/sys/class/net/" + d.Name + "/speed") // the read fails on a link without one
	speed, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return max(speed, 0)
}

// Uplink returns the link of the host's default route, or nil.
func Uplink() (*model.Link, error) {
	for i, family := range []int{unix.AF_INET, unix.AF_INET6} {
		table, err := rtnl.DefaultRoutes(family)
		if err != nil {
			return nil, err
		}
		if index := table.Default(model.Families[i]); index != 0 {
			return rtnl.Host.LinkAt(index)
		}
	}
	return nil, nil
}
