package conntrack

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// mostFiltered is how many addresses get walks of their own. Sending an entry costs the kernel and
// this process some twenty times as much as passing over it, and each address takes two walks.
const mostFiltered = 4

// ListWithEnd returns the connections whose real client or server, whatever NAT has made of them, is one
// of the addresses. For a few IPv4 addresses, its cost hardly grows with the other connections.
func ListWithEnd(addrs []netip.Addr) ([]Connection, error) {
	wanted := map[netip.Addr]bool{}
	var ipv4 []netip.Addr
	for _, addr := range addrs {
		if addr.Is4() && !wanted[addr] {
			ipv4 = append(ipv4, addr)
		}
		wanted[addr] = true
	}
	hasEnd := func(c Connection) bool { return wanted[c.Original.Src.Addr()] || wanted[c.Reply.Src.Addr()] }
	if len(ipv4) > mostFiltered || countEntries() <= crowded {
		return List(hasEnd)
	}

	var found []Connection
	var err error
	add := func(more []Connection, walkErr error) {
		found = append(found, more...)
		err = errors.Join(err, walkErr)
	}
	for _, addr := range ipv4 {
		// A kernel may ignore the filters, and a connection between two of the addresses must come only once.
		isClient := func(c Connection) bool { return c.Original.Src.Addr() == addr }
		isServer := func(c Connection) bool { return c.Reply.Src.Addr() == addr && !wanted[c.Original.Src.Addr()] }
		add(walk(unix.AF_INET, sourceFilter(nl.CTA_TUPLE_ORIG, attrFilterFlags, addr), isClient))
		add(walk(unix.AF_INET, sourceFilter(nl.CTA_TUPLE_REPLY, attrReplyFlags, addr), isServer))
	}
	// Many kernels compare IPv6 addresses the wrong way round, so none is passed.
	if slices.ContainsFunc(addrs, netip.Addr.Is6) {
		add(walk(unix.AF_INET6, nil, hasEnd))
	}
	return found, err
}

// sourceFilter has the kernel send only the connections with this IPv4 source in one direction, which
// the two attributes name.
func sourceFilter(tupleAttr, flagsAttr int, source netip.Addr) []nlsock.Part {
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|tupleAttr, nil)
	ip := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	ip.AddRtAttr(nl.CTA_IP_V4_SRC, source.AsSlice())
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|attrFilter, nil)
	filter.AddRtAttr(flagsAttr, nl.Uint32Attr(bySource))
	return []nlsock.Part{tuple, filter}
}
