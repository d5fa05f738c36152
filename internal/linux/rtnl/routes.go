package rtnl

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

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
		found, err := consistent(func() (model.RouteTable, error) { return s.dumpRoutes(uint8(family), keep) })
		// ENOENT: the table has never had a route.
		if table = append(table, found...); err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, fmt.Errorf("list routes: %w", err)
		}
	}
	slices.SortStableFunc(table, func(a, b model.TableRoute) int { return cmp.Compare(a.Metric, b.Metric) })
	return table, nil
}

func (s *Socket) dumpRoutes(family uint8, keep func(dst netip.Prefix) bool) (table model.RouteTable, err error) {
	filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Table: unix.RT_TABLE_MAIN}}
	err = s.exchange(unix.RTM_GETROUTE, unix.NLM_F_DUMP, []nl.NetlinkRequestData{filter}, func(reply []byte) {
		header, attrs := nl.DeserializeRtMsg(reply), reply[unix.SizeofRtMsg:]
		// A kernel without IPv6 answers for the families that it has.
		if header.Family != family || header.Type != unix.RTN_UNICAST {
			return
		}
		dst, ok := netip.AddrFromSlice(attribute(attrs, unix.RTA_DST))
		if !ok && family == unix.AF_INET {
			dst = netip.IPv4Unspecified()
		} else if !ok {
			dst = netip.IPv6Unspecified()
		}
		route := model.TableRoute{
			Dst: netip.PrefixFrom(dst, int(header.Dst_len)), Link: number(attrs, unix.RTA_OIF, 0), Metric: int(uint32(number(attrs, unix.RTA_PRIORITY, 0))),
		}
		if hops := attribute(attrs, unix.RTA_MULTIPATH); len(hops) >= unix.SizeofRtNexthop {
			route.Link = int(binary.NativeEndian.Uint32(hops[4:])) // the first one's rtnh_ifindex
		}
		if keep(route.Dst) {
			table = append(table, route)
		}
	})
	return table, err
}
