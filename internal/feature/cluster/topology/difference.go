package topology

import (
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// What the tables hold of a peer depends on the membership, on that peer and its list, and on which other
// peers have one of its addresses. So a change of some peers can be worked out without the rest.

// ChangedPeers returns the peers that only one of two sorted lists has. One that differs is there twice.
func ChangedPeers(before, after []Node) (changed []Node) {
	for len(before) > 0 && len(after) > 0 {
		switch {
		case before[0].Compare(after[0]) > 0:
			changed = append(changed, after[0])
			after = after[1:]
		case reflect.DeepEqual(&before[0], &after[0]):
			before = before[1:]
			after = after[1:]
		default:
			changed = append(changed, before[0])
			before = before[1:]
		}
	}
	return slices.Concat(changed, before, after)
}

// PeersConcernedBy returns the peers that have the subnets of any of some nodes, or one of their addresses.
//
// Every node may list the same address, as that of Docker's bridge. Two peers that do so stand for all: while
// they list it, it means none of the others, whatever becomes of the nodes.
func (m Mesh) PeersConcernedBy(nodes []Node) (concerned []Node) {
	const enough = 2
	subnets := map[netip.Prefix]bool{}
	// listers counts, for each of the nodes' addresses, the peers so far that have it among their OtherAddrs.
	listers := map[netip.Addr]int{}
	for _, n := range nodes {
		subnets[n.Subnets[0]] = true
		for _, addr := range n.claimedAddrs() {
			listers[addr] = 0
		}
	}

	for _, peer := range m.Peers {
		if subnets[peer.Subnets[0]] {
			concerned = append(concerned, peer)
			continue
		}
		shares := false
		for _, addr := range peer.claimedAddrs() {
			count, isOfNodes := listers[addr]
			isReachedAt := model.HasAddr(peer.Addrs, addr)
			if !isOfNodes || (count >= enough && !isReachedAt) {
				continue
			}
			shares = true
			if slices.Contains(peer.OtherAddrs, addr) {
				listers[addr]++
			}
		}
		if shares {
			concerned = append(concerned, peer)
		}
	}
	return concerned
}

// claimedAddrs returns, each once, the addresses outside the ranges that the node says are its own.
func (n Node) claimedAddrs() []netip.Addr {
	addrs := n.ownAddrs()
	if n.Inside.IsValid() {
		addrs = append(addrs, n.Inside)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}
