package topology

import (
	"cmp"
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
	// MTU is that of the link that leads to the other nodes, or the least if there are several.
	MTU int `json:"mtu"`
	// Release is that of its agent. Release 1.1.0 leaves it out, and the fields below too.
	Release string `json:"release,omitempty"`
	// Claimed is the sequence of the first record in which the node had its subnets. Whatever is older
	// has been brought back by a restore.
	Claimed uint64 `json:"claimed,omitempty"`
	// Replaced is the sequence of the record that this claim took the place of, or 0 if the servers had none.
	Replaced uint64 `json:"replaced,omitempty"`
	// Precedence decides between nodes that have the same address. See Supersedes.
	Precedence uint64 `json:"precedence,omitempty"`
	// Inside is set on a node behind one-to-one NAT. It is the address of the node's link, to which a
	// router translates the first of Addrs. Peers never send to it.
	Inside netip.Addr `json:"inside,omitzero"`
	// PublicKey is the node's WireGuard key. It is set while that tunnel is in force there, or asked for.
	PublicKey string `json:"publicKey,omitempty"`
	// PortRanges are set with it. They have every port that may be mapped there, and other hosts encrypt for those.
	PortRanges PortRanges `json:"portRanges,omitempty"`

	// Revision is that of the cluster's settings which are in force on the node.
	Revision uint64 `json:"revision,omitempty"`
	// Wants are the settings that the node's conflist asks for, if they differ from those in force.
	Wants *Cluster `json:"wants,omitempty"`
	// Client is the ID by which Nomad knows the machine. It is set once the servers have shown that node.
	Client string `json:"client,omitempty"`

	// Policy means that the network is under a policy there, or is about to be.
	Policy bool `json:"policy,omitempty"`
	// Lists means that the node lists its workload, as all do while any has a policy.
	Lists bool `json:"lists,omitempty"`
	// ListsWithoutPolicy means that it knows of no policy, and lists for the sake of services, or of open UDP flows.
	ListsWithoutPolicy bool `json:"listsWithoutPolicy,omitempty"`
	// OtherAddrs are the machine's other addresses, at which its mapped ports answer too. They are
	// set only together with Lists or PublicKey.
	OtherAddrs []netip.Addr `json:"otherAddrs,omitempty"`
	// Gained orders the nodes by when each last gained an address that another had. See SettleFloatingAddrs.
	Gained uint64 `json:"gained,omitempty"`
}

// MostOtherAddrs bounds OtherAddrs. Every peer translates each mapped port for each of them.
const MostOtherAddrs = 64

// IsRelease110 reports whether the node has yet to be upgraded from that release. Under a policy it
// lists its containers, but neither its ports nor its other addresses.
func (n Node) IsRelease110() bool { return n.Release == "" }

// HasList reports whether the node's variable has a workload, even an empty one.
func (n Node) HasList() bool { return n.Lists || n.IsRelease110() }

// ownAddrs returns the machine's addresses outside the ranges.
func (n Node) ownAddrs() []netip.Addr {
	addrs := make([]netip.Addr, 0, len(n.Addrs)+len(n.OtherAddrs)+len(n.Subnets)) // AllAddrs adds the gateways.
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

// Endpoint returns the address to which peers send a tunnel's packets, and from which they get the
// node's. It is not valid for a node without addresses.
func (n Node) Endpoint() netip.Addr {
	if len(n.Addrs) == 0 {
		return netip.Addr{}
	}
	return n.Addrs[0].Addr()
}

// LocalEndpoint returns Endpoint as the node's own kernel sees it, which differs behind NAT.
func (n Node) LocalEndpoint() netip.Addr { return cmp.Or(n.Inside, n.Endpoint()) }

// SharesAddrWith reports whether two nodes have the same address.
func (n Node) SharesAddrWith(o Node) bool {
	return slices.ContainsFunc(o.Addrs, func(p netip.Prefix) bool { return model.HasAddr(n.Addrs, p.Addr()) })
}

// Supersedes reports whether the node has taken over the address of another, which has not been heard from
// since. A node raises its Precedence above the other's when it first finds its address in use, and from
// then on only draws level. So two nodes that both run end up with the same.
func (n Node) Supersedes(o Node) bool { return n.Precedence > o.Precedence && n.SharesAddrWith(o) }

// Overlooked reports whether the node has claimed its subnets without knowing that another had them, as
// on servers that had lost that node's claim.
func (n Node) Overlooked(holder Node) bool {
	return n.ID != holder.ID && n.Replaced < holder.Claimed && holder.Claimed < n.Claimed
}

// WithoutSuperseded returns the nodes that no other supersedes.
func WithoutSuperseded(nodes []Node) []Node {
	successors := slices.DeleteFunc(slices.Clone(nodes), func(n Node) bool { return n.Precedence == 0 })
	return slices.DeleteFunc(slices.Clone(nodes), func(n Node) bool {
		return slices.ContainsFunc(successors, func(successor Node) bool { return successor.Supersedes(n) })
	})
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
