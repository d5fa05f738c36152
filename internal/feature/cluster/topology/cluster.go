package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Tunnel is the value of the key "tunnel", which says when nodes reach each other through one.
type Tunnel string

// The values of the key.
const (
	// TunnelAuto uses a plain route to peers on the same link, and a tunnel to the rest.
	TunnelAuto   Tunnel = "auto"
	TunnelAlways Tunnel = "always"
	TunnelNever  Tunnel = "never"
	// TunnelWireGuard encrypts the traffic to every peer.
	TunnelWireGuard Tunnel = "wireguard"
)

// AllowsPlainRoutes reports whether a peer on the same link is reached without the tunnel.
func (t Tunnel) AllowsPlainRoutes() bool { return t == TunnelAuto || t == TunnelNever }

// Range is cut into subnets of NodePrefix bits, one for each node.
type Range struct {
	Subnet     netip.Prefix `json:"subnet"`
	NodePrefix int          `json:"nodePrefix"`
}

func (r Range) String() string { return fmt.Sprintf("%s by /%d", r.Subnet, r.NodePrefix) }

// Holds reports whether subnet is one of those that the range is cut into.
func (r Range) Holds(subnet netip.Prefix) bool {
	return subnet.Bits() == r.NodePrefix && subnet == subnet.Masked() && r.Subnet.Contains(subnet.Addr())
}

// Cluster is what all nodes of a cluster network must agree on.
type Cluster struct {
	// Ranges has at most one of each family, IPv4 first.
	Ranges []Range `json:"ranges"`
	Tunnel Tunnel  `json:"tunnel"`
	// VNI is a number that tells the network from the others on its nodes.
	VNI uint32 `json:"vni"`
	// Port is the tunnel's UDP port.
	Port uint16 `json:"port"`
}

// Equal reports whether two nodes with these settings can share a network.
func (c Cluster) Equal(o Cluster) bool {
	return slices.Equal(c.Ranges, o.Ranges) && c.Tunnel == o.Tunnel && c.VNI == o.VNI && c.Port == o.Port
}

// Covers reports whether addr is in one of the ranges.
func (c Cluster) Covers(addr netip.Addr) bool {
	return slices.ContainsFunc(c.Ranges, func(r Range) bool { return r.Subnet.Contains(addr) })
}

// Serves reports whether containers have addresses of a family.
func (c Cluster) Serves(family model.Family) bool {
	return slices.ContainsFunc(c.Ranges, func(r Range) bool { return model.FamilyOf(r.Subnet.Addr()) == family })
}

// Prefixes returns the whole ranges.
func (c Cluster) Prefixes() (prefixes []netip.Prefix) {
	for _, r := range c.Ranges {
		prefixes = append(prefixes, r.Subnet)
	}
	return prefixes
}

// CanBeOwn reports whether a node may list addr as an address of its own.
func (c Cluster) CanBeOwn(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() && !addr.Is4In6() && addr.Zone() == "" && !c.Covers(addr)
}

// CheckNode fails if no route could be made to a node.
func (c Cluster) CheckNode(n Node) error {
	const leastMTU = 576
	hasOneAddr := len(n.Addrs) == 1
	hasOneOfEach := len(n.Addrs) == 2 && n.Addrs[0].Addr().Is4() && !n.Addrs[1].Addr().Is4()
	switch {
	case !c.Fits(n.Subnets):
		return fmt.Errorf("its subnets %v are not those of one node in the ranges %v", n.Subnets, c.Prefixes())
	case n.MTU < leastMTU:
		return fmt.Errorf("its MTU of %d is below %d", n.MTU, leastMTU)
	case !hasOneAddr && !hasOneOfEach:
		return fmt.Errorf("its addresses %v are not one or one of each family, IPv4 first", n.Addrs)
	}
	for _, addr := range n.ownAddrs() {
		if !c.CanBeOwn(addr) {
			return fmt.Errorf("its address %s is not a unicast address outside the ranges", addr)
		}
	}
	if len(n.OtherAddrs) > MostOtherAddrs {
		return fmt.Errorf("it lists over %d other addresses", MostOtherAddrs)
	}
	return n.PortRanges.check()
}
