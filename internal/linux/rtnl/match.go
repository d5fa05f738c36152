package rtnl

import (
	"cmp"
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

// Matched is the entry of a routing table that a packet follows.
type Matched struct {
	Dst netip.Prefix
	// Links has the index of each next hop's link.
	Links []int
}

// Match is Lookup for the whole route, as `ip route get fibmatch` is.
func Match(q Query) (Matched, error) {
	header, attrs, err := q.ask(unix.RTM_F_FIB_MATCH)
	if err != nil {
		return Matched{}, err
	}
	dst := cmp.Or(attrs.Addr(unix.RTA_DST), model.FamilyOf(q.Dst).Unspecified())
	return Matched{Dst: netip.PrefixFrom(dst, int(header.Dst_len)), Links: nextHopLinks(attrs)}, nil
}

// nextHopLinks returns the links of a route, which has either one or a list of struct rtnexthop.
func nextHopLinks(route nlsock.Attrs) (links []int) {
	if link := route.Int(unix.RTA_OIF, 0); link != 0 {
		return []int{link}
	}
	const indexAt = 4
	for hops := route.Get(unix.RTA_MULTIPATH); len(hops) >= unix.SizeofRtNexthop; {
		links = append(links, int(binary.NativeEndian.Uint32(hops[indexAt:])))
		size := max(int(binary.NativeEndian.Uint16(hops)), unix.SizeofRtNexthop)
		hops = hops[min(size, len(hops)):]
	}
	return links
}
