package model

import (
	"net"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
)

// BuiltinVeth is the builtin driver's work for one container: a veth pair, with its addresses and
// routes. It comes from a bridge or ptp entry that has host-local or no IPAM.
type BuiltinVeth struct {
	// StepsBefore is how many of the attachment's Steps run before it is made.
	StepsBefore int

	// Bridge is empty for a routed pair, as ptp makes it.
	Bridge   string
	MTU      int
	Hairpin  bool
	Isolated bool
	Promisc  bool
	// MAC is the container's, or nil for a random one.
	MAC net.HardwareAddr
	// Gateway gives the host the gateway of each address.
	Gateway bool
	// Localnet lets clients on 127.0.0.1 reach the mapped ports of a routed pair.
	Localnet bool
	// ForceAddress lets that gateway take the place of another address on the bridge.
	ForceAddress bool
	// DefaultRoute adds a default route for each family, unless Routes has one with a gateway.
	DefaultRoute bool

	// RangeSets give the container one address each.
	RangeSets []Ranges
	// Addrs are the addresses that were asked for. A set that holds one of them gives that one.
	Addrs  []netip.Addr
	Routes []*types.Route
	// DNS is nil if the entry has none. The file ResolvConf, if named, then gives it.
	DNS        *types.DNS
	ResolvConf string
}
