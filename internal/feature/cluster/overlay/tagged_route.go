package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// taggedMetric is the metric of our routes. The kernel replaces only a route with the same metric,
// so another program's route to the same destination is left alone.
const taggedMetric = 512

// fallbackMetric is that of a route which counts only while we have no other to its destination.
const fallbackMetric = taggedMetric + 1

// TaggedRoute is one of the host's routes that is tagged as ours by rtnl.Protocol. Without a Link
// it says that Dst is unreachable.
type TaggedRoute struct {
	Table        uint32
	Dst          netip.Prefix
	Link, MTU    int
	Gateway, Src netip.Addr
	// OnLink means that Gateway is in none of the link's subnets.
	OnLink bool
	// Fallback means that it stands behind another route of ours to Dst.
	Fallback bool
}

// routeKey is what two routes of ours must have in common for one to replace the other.
type routeKey struct {
	table    uint32
	dst      netip.Prefix
	fallback bool
}

func (r TaggedRoute) key() routeKey { return routeKey{r.Table, r.Dst, r.Fallback} }

// TaggedRoutes returns our routes in every table. It has the kernel leave out the others,
// however many they are, which the netlink library cannot do.
func TaggedRoutes() (routes []TaggedRoute, err error) {
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Protocol: rtnl.Protocol}}
		replies, err := rtnl.Request(unix.RTM_GETROUTE, unix.NLM_F_DUMP, filter)
		if err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		for _, reply := range replies {
			header := nl.DeserializeRtMsg(reply)
			attrs := nlsock.AttrsOf(reply, unix.SizeofRtMsg)
			cached := header.Flags&unix.RTM_F_CLONED != 0
			metric := attrs.Uint32(unix.RTA_PRIORITY)
			hasOurMetric := metric == taggedMetric || metric == fallbackMetric
			if header.Family == family && !cached && hasOurMetric {
				routes = append(routes, parseTaggedRoute(header, attrs))
			}
		}
	}
	return routes, nil
}

func parseTaggedRoute(header *nl.RtMsg, attrs nlsock.Attrs) TaggedRoute {
	r := TaggedRoute{Table: attrs.Uint32(unix.RTA_TABLE), Dst: netip.PrefixFrom(attrs.Addr(unix.RTA_DST), int(header.Dst_len))}
	r.Fallback = attrs.Uint32(unix.RTA_PRIORITY) == fallbackMetric
	if header.Type == unix.RTN_UNICAST {
		r.Link = attrs.Int(unix.RTA_OIF, 0)
		r.MTU = attrs.Nested(unix.RTA_METRICS).Int(unix.RTAX_MTU, 0)
		r.Gateway = attrs.Addr(unix.RTA_GATEWAY)
		r.Src = attrs.Addr(unix.RTA_PREFSRC)
		r.OnLink = header.Flags&unix.RTNH_F_ONLINK != 0
	}
	return r
}

// identity returns a request with just the fields by which the kernel finds the route.
func (r TaggedRoute) identity() *netlink.Route {
	table := cmp.Or(r.Table, unix.RT_TABLE_MAIN)
	metric := taggedMetric
	if r.Fallback {
		metric = fallbackMetric
	}
	return &netlink.Route{Table: int(table), Dst: model.IPNet(r.Dst), Protocol: rtnl.Protocol, Priority: metric}
}

// Replace adds the route, or puts it in the place of ours to the same destination, in one step.
func (r TaggedRoute) Replace() error {
	route := r.identity()
	if r.Link == 0 {
		route.Type = unix.RTN_UNREACHABLE
		return netlink.RouteReplace(route)
	}
	route.LinkIndex = r.Link
	route.MTU = r.MTU
	route.Gw = r.Gateway.AsSlice()
	route.Src = r.Src.AsSlice()
	if r.OnLink {
		route.SetFlag(netlink.FLAG_ONLINK)
	}
	return netlink.RouteReplace(route)
}

// Delete removes the route if it still exists.
func (r TaggedRoute) Delete() error {
	route := r.identity()
	route.Scope = netlink.SCOPE_NOWHERE
	if err := netlink.RouteDel(route); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}
