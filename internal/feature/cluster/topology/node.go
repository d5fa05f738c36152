package topology

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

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
	for _, prefix := range n.Addrs {
		if model.FamilyOf(prefix.Addr()) == family {
			return prefix
		}
	}
	return netip.Prefix{}
}

// SharesAddrWith reports whether two nodes have the same address. That happens when a machine gets
// the address of a node that is gone, but has not been released.
func (n Node) SharesAddrWith(o Node) bool {
	return slices.ContainsFunc(o.Addrs, func(p netip.Prefix) bool { return model.HasAddr(n.Addrs, p.Addr()) })
}

// SharesLinkWith reports whether each node's address of a family is within the other's prefix.
func (n Node) SharesLinkWith(o Node, family model.Family) bool {
	ours := n.Addr(family)
	theirs := o.Addr(family)
	return ours.Contains(theirs.Addr()) && theirs.Contains(ours.Addr())
}

// CanAssign reports whether a container of the node can have addr.
func (n Node) CanAssign(addr netip.Addr) bool {
	return slices.ContainsFunc(n.Subnets, func(s netip.Prefix) bool { return s.Contains(addr) && addr != model.GatewayOf(s) })
}
