package topology

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Tunnel says when nodes reach each other through VXLAN.
type Tunnel string

// The values of the tunnel key.
const (
	// TunnelAuto uses a plain route to peers on the same link, and VXLAN to the rest.
	TunnelAuto   Tunnel = "auto"
	TunnelAlways Tunnel = "always"
	TunnelNever  Tunnel = "never"
)

// Cluster is what all nodes of a cluster network must agree on.
type Cluster struct {
	// Ranges has at most one of each family, IPv4 first.
	Ranges []Range `json:"ranges"`
	Tunnel Tunnel  `json:"tunnel"`
	VNI    uint32  `json:"vni"`
	Port   uint16  `json:"port"`
	// Policy means that the network is under a policy, so that nodes publish their jobs.
	Policy bool `json:"policy,omitempty"`
}

// Range is cut into subnets of NodePrefix bits, one for each node.
type Range struct {
	Subnet     netip.Prefix `json:"subnet"`
	NodePrefix int          `json:"nodePrefix"`
}

// Equal reports whether nodes with these two can share a network.
func (c Cluster) Equal(o Cluster) bool {
	return slices.Equal(c.Ranges, o.Ranges) && c.Tunnel == o.Tunnel && c.VNI == o.VNI && c.Port == o.Port && c.Policy == o.Policy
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

func (r Range) String() string { return fmt.Sprintf("%s by /%d", r.Subnet, r.NodePrefix) }

// Holds reports whether subnet is one of those that the range is cut into.
func (r Range) Holds(subnet netip.Prefix) bool {
	return subnet.Bits() == r.NodePrefix && subnet == subnet.Masked() && r.Subnet.Contains(subnet.Addr())
}

// Fits reports whether subnets are those of a slot.
func (c Cluster) Fits(subnets []netip.Prefix) bool {
	if len(subnets) == 0 || len(subnets) != len(c.Ranges) {
		return false
	}
	slot, ok := c.SlotOf(subnets[0])
	return ok && slices.Equal(c.SubnetsAt(slot), subnets)
}

// TunnelsToNodes reports whether containers reach the peers' own addresses through the tunnel.
// Under a policy they keep their source there, which a router between would not pass.
func (c Cluster) TunnelsToNodes() bool { return c.Policy && c.Tunnel != TunnelNever }

// NodeRouteMark is the bit of the packet mark that chooses those routes.
const NodeRouteMark uint32 = 1 << 12

// ContainerMTU returns that of a node's containers. It leaves room for the tunnel whether
// or not a peer needs one yet.
func (c Cluster) ContainerMTU(n Node) int {
	const overIPv4, overIPv6, leastIPv6, greatest = 50, 70, 1280, 65535
	mtu := min(n.MTU, greatest)
	switch {
	case c.Tunnel == TunnelNever:
	case n.Addr(model.IPv4).IsValid():
		mtu -= overIPv4
	default:
		mtu -= overIPv6
	}
	if c.Serves(model.IPv6) {
		return max(mtu, leastIPv6)
	}
	return mtu
}

// TunnelPrefix begins the name of every VXLAN link of ours.
const TunnelPrefix = "nbv-"

// BridgeName returns the default name of a cluster network's bridge.
func BridgeName(network string) string { return "nbc-" + ShortName(network) }

// TunnelLink returns the name of a cluster network's VXLAN link.
func TunnelLink(network string) string { return TunnelPrefix + ShortName(network) }

// ShortName returns a network's name, or a stand-in if it does not fit into a link's.
func ShortName(network string) string {
	const room = 11
	if len(network) <= room {
		return network
	}
	sum := sha256.Sum256([]byte(network))
	return network[:3] + hex.EncodeToString(sum[:4])
}

// Node is one machine of a cluster network.
type Node struct {
	// ID is random, and kept on the node's disk. Name is its host name, for people.
	ID   string `json:"id"`
	Name string `json:"name"`
	// Subnets has one of each range, in the same order.
	Subnets []netip.Prefix `json:"subnets"`
	// Addrs are those at which the other nodes reach it, each with the length of its link's
	// prefix. There is at most one of each family, IPv4 first.
	Addrs []netip.Prefix `json:"addrs"`
	// MTU is that of the link that has Addrs.
	MTU int `json:"mtu"`
}

// Compare orders nodes by their first subnets.
func (n Node) Compare(o Node) int { return n.Subnets[0].Compare(o.Subnets[0]) }

// Addr returns the node's address of a family, which is not valid if it has none.
func (n Node) Addr(family model.Family) netip.Prefix {
	if i := slices.IndexFunc(n.Addrs, func(p netip.Prefix) bool { return model.FamilyOf(p.Addr()) == family }); i >= 0 {
		return n.Addrs[i]
	}
	return netip.Prefix{}
}

// Membership is this node's place in a cluster network. It is all that an ADD reads.
type Membership struct {
	Network string `json:"network"`
	Cluster
	// Interface names the link that has the node's addresses.
	Interface string `json:"interface"`
	Self      Node   `json:"self"`
}

// Matches reports whether n is the membership's network, on the node's present subnets.
func (m Membership) Matches(n model.Network) bool {
	lacks := func(subnet netip.Prefix) bool {
		return !slices.ContainsFunc(n.Pools, func(p model.Pool) bool { return p.Ranges.Covers(subnet.Addr()) })
	}
	return n.Name == m.Network && len(m.Self.Subnets) > 0 && slices.Equal(n.Spans, m.Prefixes()) && !slices.ContainsFunc(m.Self.Subnets, lacks)
}

// Path is the way in which containers' packets get to a peer.
type Path string

// The paths.
const (
	Direct Path = "direct"
	VXLAN  Path = "vxlan"
	NoPath Path = "none"
)

// PathTo returns the path for a family's packets. The peer comes to the same answer.
func (m Membership) PathTo(peer Node, family model.Family) Path {
	ours, theirs := m.Self.Addr(family), peer.Addr(family)
	switch {
	case m.SharesAddr(peer):
	case m.Tunnel != TunnelAlways && ours.Contains(theirs.Addr()) && theirs.Contains(ours.Addr()):
		return Direct
	case m.Tunnel != TunnelNever && m.Underlay(peer).IsValid():
		return VXLAN
	}
	return NoPath
}

// SharesAddr reports whether a peer has this node's address, as one may that is gone.
func (m Membership) SharesAddr(peer Node) bool {
	return slices.ContainsFunc(peer.Addrs, func(p netip.Prefix) bool { return model.HasAddr(m.Self.Addrs, p.Addr()) })
}

// Underlay returns the peer's end of the tunnel, which is not valid if there can be none.
// A node's tunnel has the family of its first address.
func (m Membership) Underlay(peer Node) netip.Addr {
	if len(m.Self.Addrs) == 0 || len(peer.Addrs) == 0 || m.Self.Addrs[0].Addr().Is4() != peer.Addrs[0].Addr().Is4() {
		return netip.Addr{}
	}
	return peer.Addrs[0].Addr()
}

// Mesh is a cluster network as this node knows it.
type Mesh struct {
	Membership
	// Peers are in the order of their first subnets.
	Peers []Node
}

// PeerAddrs returns the peers' own addresses, sorted.
func (m Mesh) PeerAddrs() (addrs []netip.Addr) {
	for _, peer := range m.Peers {
		for _, addr := range peer.Addrs {
			addrs = append(addrs, addr.Addr())
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

// Extends reports whether m is earlier with more peers, and no other change.
func (m Mesh) Extends(earlier Mesh) bool {
	missing := earlier.Peers // both lists are in the order of the subnets
	for _, peer := range m.Peers {
		if len(missing) > 0 && reflect.DeepEqual(peer, missing[0]) {
			missing = missing[1:]
		}
	}
	return len(missing) == 0 && len(m.Peers) > len(earlier.Peers) && reflect.DeepEqual(m.Membership, earlier.Membership)
}

// Check fails if a subnet is not one of the ranges', or has two holders, or if a node
// could not be reached.
func (m Mesh) Check() error {
	holders := make(map[netip.Prefix]string, len(m.Peers))
	for _, n := range append([]Node{m.Self}, m.Peers...) {
		if err := m.CheckNode(n); err != nil {
			return fmt.Errorf("network %s: node %q: %w", m.Network, n.Name, err)
		}
		for _, subnet := range n.Subnets {
			if holder, held := holders[subnet]; held {
				return fmt.Errorf("network %s: nodes %q and %q both have subnet %s", m.Network, holder, n.Name, subnet)
			}
			holders[subnet] = n.Name
		}
	}
	return nil
}

// CheckNode fails if no route could be made to a node.
func (c Cluster) CheckNode(n Node) error {
	const leastMTU = 576
	switch {
	case !c.Fits(n.Subnets):
		return fmt.Errorf("its subnets %v are not those of one node in the ranges %v", n.Subnets, c.Prefixes())
	case n.MTU < leastMTU:
		return fmt.Errorf("its MTU of %d is below %d", n.MTU, leastMTU)
	case len(n.Addrs) == 0 || len(n.Addrs) > 2 || (len(n.Addrs) == 2 && (!n.Addrs[0].Addr().Is4() || n.Addrs[1].Addr().Is4())):
		return fmt.Errorf("its addresses %v are not one or one of each family, IPv4 first", n.Addrs)
	}
	for _, prefix := range n.Addrs {
		if addr := prefix.Addr(); !addr.IsGlobalUnicast() || addr.Is4In6() || c.Covers(addr) {
			return fmt.Errorf("its address %s is not a unicast address outside the ranges", addr)
		}
	}
	return nil
}

// HasAuthorOf reports whether a list of containers is that of one of the peers.
func (m Mesh) HasAuthorOf(list PeerContainers) bool {
	at, found := slices.BinarySearchFunc(m.Peers, list, func(peer Node, list PeerContainers) int {
		return slices.CompareFunc(peer.Subnets, list.Subnets, netip.Prefix.Compare)
	})
	return found && list.IsOf(m.Peers[at])
}
