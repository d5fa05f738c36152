package duty

import (
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// changesLocalAddrs reports whether a message is about a route of type local. Those routes,
// and not the addresses of links, are what the rules for mapped ports go by. An IPv6 address
// gets its route only after duplicate address detection.
func changesLocalAddrs(m syscall.NetlinkMessage) bool {
	aboutRoute := m.Header.Type == unix.RTM_NEWROUTE || m.Header.Type == unix.RTM_DELROUTE
	if !aboutRoute || len(m.Data) < unix.SizeofRtMsg || nl.DeserializeRtMsg(m.Data).Type != unix.RTN_LOCAL {
		return false
	}
	dst, _ := netip.AddrFromSlice(attribute(m, unix.SizeofRtMsg, unix.RTA_DST))
	everyVethHasOne := dst.Is6() && dst.IsLinkLocalUnicast()
	return !everyVethHasOne
}
