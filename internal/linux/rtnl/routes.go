package rtnl

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

// Protocol is the number that tells our routes and routing rules from all others.
const Protocol = 110

// Routes reads the host's main table. family is one of the AF constants.
func Routes(family int) (model.RouteTable, error) { return hostRoutes(family, anyRoute) }

// DefaultRoutes returns the default routes among Routes.
func DefaultRoutes(family int) (model.RouteTable, error) {
	return hostRoutes(family, func(dst netip.Prefix) bool { return dst.Bits() == 0 })
}

// Routes reads the main table of the socket's namespace. The kernel cannot dump routes by ID.
func (s *Socket) Routes() (model.RouteTable, error) { return s.routes(unix.AF_UNSPEC, anyRoute) }

func anyRoute(netip.Prefix) bool { return true }

func hostRoutes(family int, keep func(dst netip.Prefix) bool) (model.RouteTable, error) {
	s, err := hostSocket()
	if err != nil {
		return nil, err
	}
	return s.routes(family, keep)
}

func (s *Socket) routes(family int, keep func(dst netip.Prefix) bool) (table model.RouteTable, err error) {
	families := []int{family}
	if family == unix.AF_UNSPEC {
		families = []int{unix.AF_INET, unix.AF_INET6}
	}
	for _, family := range families {
		found, err := nlsock.Consistent(func() (model.RouteTable, error) { return s.dumpRoutes(uint8(family), keep) })
		// ENOENT means that the table has never had a route.
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		table = append(table, found...)
	}
	slices.SortStableFunc(table, func(a, b model.TableRoute) int { return cmp.Compare(a.Metric, b.Metric) })
	return table, nil
}

func (s *Socket) dumpRoutes(family uint8, keep func(dst netip.Prefix) bool) (table model.RouteTable, err error) {
	filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Table: unix.RT_TABLE_MAIN}}
	collect := func(reply []byte) {
		header := nl.DeserializeRtMsg(reply)
		// A kernel without IPv6 answers for the families that it has.
		if header.Family != family || header.Type != unix.RTN_UNICAST {
			return
		}
		if route := parseRoute(header, nlsock.AttrsOf(reply, unix.SizeofRtMsg)); keep(route.Dst) {
			table = append(table, route)
		}
	}
	err = s.conn.Visit(collect, unix.RTM_GETROUTE, unix.NLM_F_DUMP, filter)
	return table, err
}

func parseRoute(header *nl.RtMsg, attrs nlsock.Attrs) model.TableRoute {
	// A default route has no destination.
	anywhere := netip.IPv6Unspecified()
	if header.Family == unix.AF_INET {
		anywhere = netip.IPv4Unspecified()
	}
	route := model.TableRoute{
		Dst:    netip.PrefixFrom(cmp.Or(attrs.Addr(unix.RTA_DST), anywhere), int(header.Dst_len)),
		Metric: int(attrs.Uint32(unix.RTA_PRIORITY)),
	}
	if links := nextHopLinks(attrs); len(links) > 0 {
		route.Link = links[0]
	}
	return route
}

// UnreachableRoutes returns the destinations of our unreachable routes with that metric.
func UnreachableRoutes(metric int) (subnets []netip.Prefix, err error) {
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Protocol: Protocol, Type: unix.RTN_UNREACHABLE}}
		replies, err := Request(unix.RTM_GETROUTE, unix.NLM_F_DUMP, filter)
		if err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		for _, reply := range replies {
			header := nl.DeserializeRtMsg(reply)
			route := parseRoute(header, nlsock.AttrsOf(reply, unix.SizeofRtMsg))
			// An old kernel ignores the filter.
			isOurs := header.Protocol == Protocol && header.Type == unix.RTN_UNREACHABLE
			if header.Family == family && isOurs && route.Metric == metric {
				subnets = append(subnets, route.Dst)
			}
		}
	}
	return subnets, nil
}
