package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// PeerContainers is what one peer has published: which job has which of its addresses.
type PeerContainers struct {
	Network string `json:"network"`
	// Node and Subnets are the peer's ID and subnets. The list counts only while a peer has both.
	Node       string            `json:"node"`
	Subnets    []netip.Prefix    `json:"subnets"`
	Containers []model.Container `json:"containers"`
}

// IsOf reports whether the list is the node's.
func (p PeerContainers) IsOf(n Node) bool {
	return p.Node == n.ID && slices.Equal(p.Subnets, n.Subnets)
}

// Check fails if the peer speaks for an address that none of its containers can have.
func (p PeerContainers) Check() error {
	if len(p.Subnets) == 0 {
		return fmt.Errorf("node %q has no subnet", p.Node)
	}
	seen := map[netip.Addr]bool{}
	for _, c := range p.Containers {
		for _, addr := range c.Addrs {
			switch {
			case (Node{Subnets: p.Subnets}).Lacks(addr):
				return fmt.Errorf("node %q lists a container at %s, which is not a container's address in %v", p.Node, addr, p.Subnets)
			case seen[addr]:
				return fmt.Errorf("node %q lists %s twice", p.Node, addr)
			}
			seen[addr] = true
		}
	}
	return nil
}

// Lacks reports whether addr is none that a container of the node can have.
func (n Node) Lacks(addr netip.Addr) bool {
	return !slices.ContainsFunc(n.Subnets, func(s netip.Prefix) bool { return s.Contains(addr) && addr != model.GatewayOf(s) })
}
