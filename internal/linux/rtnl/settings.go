package rtnl

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// From linux/ip.h, whose IPV4_DEVCONF constants count from 1.
const (
	arpNotify     = 22
	routeLocalnet = 26
)

// From linux/ipv6.h, whose DEVCONF constants count from 0.
const (
	acceptRA    = 3
	disableIPv6 = 26
	acceptDAD   = 27
)

// From linux/netconf.h.
const (
	netconfIndex      = 1
	netconfForwarding = 2
)

// Settings are some of a link's sysctls. One that cannot be read is false.
//
// They are read over netlink because a path below /proc/sys/net takes longer to look up with
// every namespace that has used it: half a millisecond at a thousand.
type Settings struct {
	// QuietIPv6 says that accept_ra and accept_dad are 0, and IPv6 that disable_ipv6 is.
	QuietIPv6, IPv6 bool
	RouteLocalnet   bool
}

// SettingsOf returns the settings of one of the host's links.
func SettingsOf(index int) Settings {
	families := hostLinkAttrs(linkHeader(index)).Nested(unix.IFLA_AF_SPEC)
	v4 := families.Nested(unix.AF_INET).Get(unix.IFLA_INET_CONF)
	v6 := families.Nested(unix.AF_INET6).Get(unix.IFLA_INET6_CONF)
	is := func(values []byte, at int, want uint32) bool {
		return len(values) >= 4*(at+1) && binary.NativeEndian.Uint32(values[4*at:]) == want
	}
	return Settings{
		QuietIPv6:     is(v6, acceptRA, 0) && is(v6, acceptDAD, 0),
		IPv6:          is(v6, disableIPv6, 0),
		RouteLocalnet: is(v4, routeLocalnet-1, 1),
	}
}

// Forwards reports whether the host is known to forward a family, AF_INET or AF_INET6.
func Forwards(family uint8) bool {
	const allLinks = -1
	header := nl.NewRtGenMsg()
	header.Family = family
	replies, _ := Request(unix.RTM_GETNETCONF, 0, header, numberAttr(netconfIndex, allLinks))
	return len(replies) > 0 && nlsock.AttrsOf(replies[0], header.Len()).Int(netconfForwarding, 0) == 1
}

// SetARPNotify turns arp_notify on for a link.
func (s *Socket) SetARPNotify(index int) error {
	families := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	families.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).AddChild(numberAttr(arpNotify, 1))
	return s.change(unix.RTM_SETLINK, 0, linkHeader(index), families)
}
