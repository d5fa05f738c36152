package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Membership is this node's place in a cluster network. It is all that an ADD reads.
type Membership struct {
	Network string `json:"network"`
	Cluster
	// Interface names the link that has the node's addresses.
	Interface string `json:"interface"`
	// Uplinks is set if Interface carries no packets, as lo does not. It names the links that the routes
	// to the peers lead through.
	Uplinks []string `json:"uplinks,omitempty"`
	// Former has the addresses that the node has had to leave, the oldest first. It goes back to one that returns.
	Former    []netip.Addr `json:"former,omitempty"`
	Self      Node         `json:"self"`
	Awareness Awareness    `json:"awareness,omitzero"`
}

// Carriers names the links on which packets from other nodes arrive.
func (m Membership) Carriers() []string {
	if len(m.Uplinks) > 0 {
		return m.Uplinks
	}
	return []string{m.Interface}
}

// Matches reports whether n is the membership's network, with the present ranges and subnets.
func (m Membership) Matches(n model.Network) bool {
	return m.HasSubnetsOf(n) && slices.Equal(n.Spans, m.Prefixes())
}

// HasSubnetsOf reports whether n is the membership's network, on the node's present subnets.
func (m Membership) HasSubnetsOf(n model.Network) bool {
	if n.Name != m.Network || len(m.Self.Subnets) == 0 {
		return false
	}
	for _, subnet := range m.Self.Subnets {
		hasPool := slices.ContainsFunc(n.Pools, func(p model.Pool) bool { return p.Ranges.Covers(subnet.Addr()) })
		if !hasPool {
			return false
		}
	}
	return true
}

// Mesh is a cluster network as this node knows it.
type Mesh struct {
	Membership
	// Peers are the other nodes, in the order of their first subnets.
	Peers []Node
	// Incomplete means that there may be more peers, since the node has lost its files or its subnets.
	Incomplete bool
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

// Check fails if a node fails CheckNode, or if two nodes have the same subnet.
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

// AuthorOf returns the peer whose list that is, or nil if there is none that has a list.
func (m Mesh) AuthorOf(list PeerContainers) *Node {
	at, found := slices.BinarySearchFunc(m.Peers, list, func(peer Node, list PeerContainers) int {
		return slices.CompareFunc(peer.Subnets, list.Subnets, netip.Prefix.Compare)
	})
	if !found || list.Network != m.Network {
		return nil
	}
	peer := &m.Peers[at]
	if !list.IsOf(*peer) || !peer.HasList() {
		return nil
	}
	return peer
}

// SharedAddrs returns the addresses that several nodes have, as each may have that of Docker's bridge.
// Such an address does not tell which node is meant.
func (m Mesh) SharedAddrs() map[netip.Addr]bool {
	seen := map[netip.Addr]bool{}
	shared := map[netip.Addr]bool{}
	for _, n := range append([]Node{m.Self}, m.Peers...) {
		for _, addr := range n.ownAddrs() {
			if seen[addr] {
				shared[addr] = true
			}
			seen[addr] = true
		}
	}
	return shared
}

// PortAddrs returns the addresses at which a connection from this node is known to meet a peer's mapped
// ports. shared is the result of SharedAddrs.
func (m Mesh) PortAddrs(peer Node, shared map[netip.Addr]bool) []netip.Addr {
	return slices.DeleteFunc(peer.AllAddrs(), func(addr netip.Addr) bool { return shared[addr] || !m.Serves(model.FamilyOf(addr)) })
}
