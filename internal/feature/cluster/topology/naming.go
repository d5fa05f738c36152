package topology

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// NodeUsage says how an operator names a node.
const NodeUsage = "NODE is a host name, a subnet, an address, or the first 8 or more characters of an ID."

// IsNamed reports whether any of the names is one of the ways to name the node that NodeUsage lists.
func (n Node) IsNamed(names ...string) bool {
	const shortestID = 8
	return slices.ContainsFunc(names, func(name string) bool {
		subnet, _ := netip.ParsePrefix(name)
		addr, _ := netip.ParseAddr(name)
		byID := len(name) >= shortestID && strings.HasPrefix(n.ID, name)
		return n.Name == name || slices.Contains(n.Subnets, subnet) || model.HasAddr(n.Addrs, addr) || byID
	})
}

// NoSuchNode is the error for a name that no node has.
func NoSuchNode(name string) error {
	return fmt.Errorf("no node is named %q; `nodes` lists them", name)
}
