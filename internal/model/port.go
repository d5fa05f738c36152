package model

import (
	"net"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
)

// BridgePort is what a bridge entry, with host-local or no IPAM, asks for one
// container: a veth pair on the bridge, and its addresses and routes.
type BridgePort struct {
	// StepsBefore is how many of the attachment's Steps run before it is made.
	StepsBefore int

	Bridge                     string
	MTU                        int
	Hairpin, Isolated, Promisc bool
	// MAC is the container's, or nil for a random one.
	MAC net.HardwareAddr
	// Gateway gives the bridge the gateway of each address. ForceAddress lets that
	// take the place of another address.
	Gateway, ForceAddress bool
	// DefaultRoute adds one for each family that Routes give none with a gateway.
	DefaultRoute bool

	// RangeSets give one address each: one of Addrs if it has any.
	RangeSets []Ranges
	Addrs     []netip.Addr
	Routes    []*types.Route
	// DNS is nil if the entry has none. The file ResolvConf, if named, then gives it.
	DNS        *types.DNS
	ResolvConf string
}
