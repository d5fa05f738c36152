package model

import (
	"net/netip"
	"slices"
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
	Ranges []ClusterRange `json:"ranges"`
	Tunnel Tunnel         `json:"tunnel"`
	VNI    uint32         `json:"vni"`
	Port   uint16         `json:"port"`
	// Policy means that the network is under a policy, so that nodes publish their jobs.
	Policy bool `json:"policy,omitempty"`
}

// ClusterRange is cut into subnets of NodePrefix bits, one for each node.
type ClusterRange struct {
	Subnet     netip.Prefix `json:"subnet"`
	NodePrefix int          `json:"nodePrefix"`
}

// Equal reports whether nodes with these two can share a network.
func (c Cluster) Equal(o Cluster) bool {
	return slices.Equal(c.Ranges, o.Ranges) && c.Tunnel == o.Tunnel && c.VNI == o.VNI && c.Port == o.Port && c.Policy == o.Policy
}

// Covers reports whether addr is in one of the ranges.
func (c Cluster) Covers(addr netip.Addr) bool {
	return slices.ContainsFunc(c.Ranges, func(r ClusterRange) bool { return r.Subnet.Contains(addr) })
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

// GatewayOf returns a node's own address in its subnet.
func GatewayOf(subnet netip.Prefix) netip.Addr { return subnet.Addr().Next() }

// Addr returns the node's address of a family, which is not valid if it has none.
func (n Node) Addr(family Family) netip.Prefix {
	if i := slices.IndexFunc(n.Addrs, func(p netip.Prefix) bool { return FamilyOf(p.Addr()) == family }); i >= 0 {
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

// Path is the way in which containers' packets get to a peer.
type Path string

// The paths.
const (
	Direct Path = "direct"
	VXLAN  Path = "vxlan"
	NoPath Path = "none"
)

// PathTo returns the path for a family's packets. The peer comes to the same answer.
func (m Membership) PathTo(peer Node, family Family) Path {
	ours, theirs := m.Self.Addr(family), peer.Addr(family)
	switch {
	case m.Tunnel != TunnelAlways && ours.Contains(theirs.Addr()) && theirs.Contains(ours.Addr()):
		return Direct
	case m.Tunnel != TunnelNever && m.Underlay(peer).IsValid():
		return VXLAN
	}
	return NoPath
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

// RemoteContainer is a container on another node, as policy sees it.
type RemoteContainer struct {
	Addrs []netip.Addr `json:"addrs"`
	// Job has no Alloc. It is zero for a container with no identity.
	Job Job `json:"job,omitzero"`
}
