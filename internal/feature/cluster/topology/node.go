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
	// Release is that of its agent. Release 1.1.0 leaves it out, and the fields below too.
	Release string `json:"release,omitempty"`

	// Policy means that the network is under a policy there, or is about to be.
	Policy bool `json:"policy,omitempty"`
	// Lists means that the node lists its workload, as all do while any has a policy.
	Lists bool `json:"lists,omitempty"`
	// ListsForFlows means that it knows of no policy, and still lists for the sake of open UDP flows.
	ListsForFlows bool `json:"listsForFlows,omitempty"`
	// OtherAddrs are the machine's other addresses, at which its mapped ports answer too. They are
	// set only together with Lists.
	OtherAddrs []netip.Addr `json:"otherAddrs,omitempty"`
}

// MostOtherAddrs bounds OtherAddrs. Every peer translates each mapped port for each of them.
const MostOtherAddrs = 64

// IsRelease110 reports whether the node has yet to be upgraded from that release. Under a policy it
// lists its containers, but neither its ports nor its other addresses.
func (n Node) IsRelease110() bool { return n.Release == "" }

// HasList reports whether the node's variable has a workload, even an empty one.
func (n Node) HasList() bool { return n.Lists || n.IsRelease110() }

// ownAddrs returns the machine's addresses outside the ranges.
func (n Node) ownAddrs() (addrs []netip.Addr) {
	for _, prefix := range n.Addrs {
		addrs = append(addrs, prefix.Addr())
	}
	return append(addrs, n.OtherAddrs...)
}

// AllAddrs returns every address that is known to be the machine's own, its gateways included.
func (n Node) AllAddrs() []netip.Addr {
	addrs := n.ownAddrs()
	for _, subnet := range n.Subnets {
		addrs = append(addrs, model.GatewayOf(subnet))
	}
	return addrs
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
