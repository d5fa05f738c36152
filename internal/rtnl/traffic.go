package rtnl

import (
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Traffic is what a link has counted: the start of the kernel's rtnl_link_stats64.
type Traffic struct{ ReceivedPackets, SentPackets, ReceivedBytes, SentBytes uint64 }

// Traffic returns nil if there is no such link or namespace.
func (ns Namespace) Traffic(index int) (*Traffic, error) {
	replies, err := ns.request(unix.RTM_GETLINK, 0, ns.target(unix.IFLA_TARGET_NETNSID, linkHeader(index))...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("read a link's counters: %w", err)
	}
	for _, reply := range replies {
		attrs, err := nl.ParseRouteAttr(reply[unix.SizeofIfInfomsg:])
		if err != nil {
			return nil, err
		}
		for _, attr := range attrs {
			if attr.Attr.Type == unix.IFLA_STATS64 {
				var t Traffic
				_, err := binary.Decode(attr.Value, binary.NativeEndian, &t)
				return &t, err
			}
		}
	}
	return nil, nil
}
