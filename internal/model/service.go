package model

import "net/netip"

// Service is a name whose addresses the host translates, for features that must know where those lead.
type Service struct {
	// Name is the whole one in DNS, in lower case and with no final dot.
	Name  string
	Addrs []netip.Addr
	// Instances are those that get traffic, as they are registered.
	Instances []netip.AddrPort
}
