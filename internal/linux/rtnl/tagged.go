package rtnl

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Protocol is the number that tells our routes and routing rules from all others.
const Protocol = 110

// taggedMetric keeps a replacement away from any other program's route to the same place.
const taggedMetric = 512

// TaggedRoute is one of the host's routes that has our Protocol. Without a Link it says
// that Dst is unreachable.
type TaggedRoute struct {
	Table        uint32
	Dst          netip.Prefix
	Link, MTU    int
	Gateway, Src netip.Addr
	// OnLink means that Gateway is in none of the link's subnets.
	OnLink bool
}

// TaggedRoutes returns those of every table. The kernel leaves out the rest, however many they are.
func TaggedRoutes() (routes []TaggedRoute, err error) {
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		replies, err := request(unix.RTM_GETROUTE, unix.NLM_F_DUMP, &nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Protocol: Protocol}})
		if err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		for _, reply := range replies {
			header, attrs := nl.DeserializeRtMsg(reply), reply[unix.SizeofRtMsg:]
			addr := func(kind uint16) netip.Addr {
				found, _ := netip.AddrFromSlice(attribute(attrs, kind))
				return found
			}
			if header.Family != family || header.Flags&unix.RTM_F_CLONED != 0 || number(attrs, unix.RTA_PRIORITY, 0) != taggedMetric {
				continue
			}
			r := TaggedRoute{Table: uint32(number(attrs, unix.RTA_TABLE, 0)), Dst: netip.PrefixFrom(addr(unix.RTA_DST), int(header.Dst_len))}
			if header.Type == unix.RTN_UNICAST {
				r.Link, r.MTU = number(attrs, unix.RTA_OIF, 0), number(attribute(attrs, unix.RTA_METRICS), unix.RTAX_MTU, 0)
				r.Gateway, r.Src, r.OnLink = addr(unix.RTA_GATEWAY), addr(unix.RTA_PREFSRC), header.Flags&unix.RTNH_F_ONLINK != 0
			}
			routes = append(routes, r)
		}
	}
	return routes, nil
}

func (r TaggedRoute) key() (*nl.RtMsg, []nl.NetlinkRequestData) {
	header := &nl.RtMsg{RtMsg: unix.RtMsg{Family: uint8(family(r.Dst.Addr())), Dst_len: uint8(r.Dst.Bits()), Protocol: Protocol}}
	return header, []nl.NetlinkRequestData{
		header, nl.NewRtAttr(unix.RTA_DST, r.Dst.Addr().AsSlice()),
		numberAttr(unix.RTA_TABLE, int(cmp.Or(r.Table, unix.RT_TABLE_MAIN))), numberAttr(unix.RTA_PRIORITY, taggedMetric),
	}
}

// Replace adds the route, or puts it in the place of ours to the same destination, in one step.
func (r TaggedRoute) Replace() error {
	header, parts := r.key()
	if header.Type = unix.RTN_UNREACHABLE; r.Link != 0 {
		if header.Type = unix.RTN_UNICAST; r.OnLink {
			header.Flags = unix.RTNH_F_ONLINK
		}
		metrics := nl.NewRtAttr(unix.RTA_METRICS, nil)
		metrics.AddChild(numberAttr(unix.RTAX_MTU, r.MTU))
		parts = append(parts, numberAttr(unix.RTA_OIF, r.Link), nl.NewRtAttr(unix.RTA_GATEWAY, r.Gateway.AsSlice()),
			nl.NewRtAttr(unix.RTA_PREFSRC, r.Src.AsSlice()), metrics)
	}
	_, err := request(unix.RTM_NEWROUTE, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK, parts...)
	return err
}

// Delete removes the route if it still exists.
func (r TaggedRoute) Delete() error {
	header, parts := r.key()
	header.Scope = unix.RT_SCOPE_NOWHERE
	if _, err := request(unix.RTM_DELROUTE, unix.NLM_F_ACK, parts...); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}
