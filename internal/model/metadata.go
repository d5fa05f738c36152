package model

import "net/netip"

// RoutedMetadataAddrs returns those addresses of clouds' metadata services that are not link-local.
func RoutedMetadataAddrs() []netip.Addr {
	return []netip.Addr{netip.MustParseAddr("fd00:ec2::254"), netip.MustParseAddr("fd20:ce::254")}
}
