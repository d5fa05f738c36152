package model

import (
	"net"
	"net/netip"
	"slices"
)

// Family is an IP version.
type Family int

// The two families.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// Families lists both.
var Families = [2]Family{IPv4, IPv6}

// Loopback is the IPv4 range that must never cross a link.
var Loopback = netip.MustParsePrefix("127.0.0.0/8")

// FamilyOf returns the family of addr.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Unspecified returns 0.0.0.0 or ::.
func (f Family) Unspecified() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Multicast returns the family's multicast range.
func (f Family) Multicast() netip.Prefix {
	if f == IPv4 {
		return netip.MustParsePrefix("224.0.0.0/4")
	}
	return netip.MustParsePrefix("ff00::/8")
}

// HostPrefix returns the prefix that holds addr alone.
func HostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// IPNet converts an address with its subnet's length.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// HasAddr reports whether addr is one of a link's addresses.
func HasAddr(addrs []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(p netip.Prefix) bool { return p.Addr() == addr })
}
