package rtnl

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// Traffic is what a link has counted: the start of the kernel's rtnl_link_stats64.
type Traffic struct{ ReceivedPackets, SentPackets, ReceivedBytes, SentBytes uint64 }

// Traffic returns nil if there is no such link or namespace.
func (ns Namespace) Traffic(index int) (*Traffic, error) {
	replies, err := ns.request(unix.RTM_GETLINK, 0, ns.target(unix.IFLA_TARGET_NETNSID, linkHeader(index))...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("read a link's counters: %w", err)
	}
	if len(replies) == 0 {
		return nil, nil
	}
	return trafficIn(linkAttrs(replies[0]).Get(unix.IFLA_STATS64)), nil
}

// HostTraffic returns the traffic of all the host's links, by index. It costs far less than
// asking for each, since the kernel need not look up their peers' namespaces.
func HostTraffic() (map[int]Traffic, error) {
	const statsLink64 = 1 // IFLA_STATS_LINK_64
	replies, err := Request(unix.RTM_GETSTATS, unix.NLM_F_DUMP, statsHeader{filter: 1 << (statsLink64 - 1)})
	if err != nil {
		return nil, fmt.Errorf("read the links' counters: %w", err)
	}
	all := map[int]Traffic{}
	for _, reply := range replies {
		attrs := nlsock.AttrsOf(reply, statsHeader{}.Len())
		if t := trafficIn(attrs.Get(statsLink64)); t != nil {
			index := int(binary.NativeEndian.Uint32(reply[4:]))
			all[index] = *t
		}
	}
	return all, nil
}

// statsHeader is the kernel's if_stats_msg: a family, a link's index and a filter.
type statsHeader struct{ filter uint32 }

func (statsHeader) Len() int { return 12 }

func (h statsHeader) Serialize() []byte {
	return binary.NativeEndian.AppendUint32(make([]byte, 8), h.filter)
}

func trafficIn(stats []byte) *Traffic {
	var t Traffic
	if _, err := binary.Decode(stats, binary.NativeEndian, &t); err != nil {
		return nil
	}
	return &t
}
