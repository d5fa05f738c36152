// Package trace works out what the host's firewall rules would do with a packet,
// without sending one.
package trace

import (
	"net/netip"

	"nomad-bridge-cni/pkg/portmap"
)

// Packet is the first of a connection. A zero field is unknown, and a rule that
// looks at it may or may not match.
type Packet struct {
	IPv6     bool
	In, Out  string
	Src, Dst netip.Addr
	Protocol portmap.Protocol
	Port     uint16
	// Mapped means that its destination has been translated.
	Mapped bool
}
