package duty

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// linkChanges is the decoder of the events about links, addresses, routes, sysctls and namespaces.
func linkChanges(m syscall.NetlinkMessage) (changes Changes, matter bool) {
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		changes.Links = linkInHeader(m)
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		changes = addrChanges(m)
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		changes = routeChanges(m)
	case unix.RTM_NEWRULE, unix.RTM_DELRULE:
		changes.Routing = true
	case unix.RTM_DELTFILTER, unix.RTM_DELQDISC:
		return Changes{Filters: linkInHeader(m)}, concernsClsact(m)
	case unix.RTM_NEWNETCONF:
		return Changes{Sysctls: true}, true
	case unix.RTM_DELNSID:
		const header = 4 // struct rtgenmsg, padded
		if id := nlsock.AttrsOf(m.Data, header).Get(unix.NETNSA_NSID); len(id) == 4 {
			return Changes{Namespaces: map[model.NSID]bool{model.NSID(nativeInt(id)): true}}, true
		}
	}
	return changes, changes.Links != nil || changes.Addrs || changes.LocalAddrs || changes.Routing
}

// concernsClsact reports whether a message is about a clsact qdisc, or one of its filters.
func concernsClsact(m syscall.NetlinkMessage) bool {
	parents := []uint32{netlink.HANDLE_CLSACT, netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS}
	return len(m.Data) >= nl.SizeofTcMsg && slices.Contains(parents, nl.DeserializeTcMsg(m.Data).Parent)
}

// addrChanges passes over a new link-local address, which every veth gets.
func addrChanges(m syscall.NetlinkMessage) (changes Changes) {
	changes.Addrs = len(m.Data) >= unix.SizeofIfAddrmsg && nl.DeserializeIfAddrmsg(m.Data).Scope == unix.RT_SCOPE_UNIVERSE
	if changes.Addrs || m.Header.Type == unix.RTM_DELADDR {
		changes.Links = linkInHeader(m)
	}
	return changes
}

func routeChanges(m syscall.NetlinkMessage) (changes Changes) {
	if len(m.Data) < unix.SizeofRtMsg {
		return changes
	}
	route := nl.DeserializeRtMsg(m.Data)
	changes.Addrs = route.Dst_len == 0
	if m.Header.Type == unix.RTM_DELROUTE {
		changes.Links = linkSet(nlsock.AttrsOf(m.Data, unix.SizeofRtMsg).Get(unix.RTA_OIF))
		changes.Routing = route.Protocol == rtnl.Protocol
	}
	// The rules for mapped ports go by the routes of type local, and not by the addresses of
	// links. An IPv6 address gets its route only after duplicate address detection.
	if route.Type == unix.RTN_LOCAL {
		dst, _ := netip.AddrFromSlice(nlsock.AttrsOf(m.Data, unix.SizeofRtMsg).Get(unix.RTA_DST))
		everyVethHasOne := dst.Is6() && dst.IsLinkLocalUnicast()
		changes.LocalAddrs = !everyVethHasOne
	}
	return changes
}

// linkInHeader returns the link of a message about a link, an address or tc. All three headers have its index at the same offset.
func linkInHeader(m syscall.NetlinkMessage) map[int]bool {
	const offset = 4
	return linkSet(m.Data[min(offset, len(m.Data)):])
}

// linkSet returns the set of the one index that value begins with, or nil if it is too short.
func linkSet(value []byte) map[int]bool {
	if len(value) < 4 {
		return nil
	}
	return map[int]bool{int(nativeInt(value)): true}
}

func nativeInt(value []byte) int32 { return int32(binary.NativeEndian.Uint32(value)) }
