package overlay

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// Path is the way in which containers' packets get to a peer: one of the constants, or the Kind of a Transport.
type Path string

// The paths that lead through no tunnel.
const (
	// Direct is a plain route to a peer on the same link.
	Direct Path = "direct"
	NoPath Path = "none"
)

// IsTunnel reports whether the path leads through a tunnel.
func (p Path) IsTunnel() bool { return p != Direct && p != NoPath }

// Paths returns every path that there can be.
func Paths() []Path {
	paths := []Path{Direct}
	for _, t := range transports {
		paths = append(paths, Path(t.Traits().Kind))
	}
	return append(paths, NoPath)
}

// PathTo returns the path to one of a peer's subnets. The peer chooses the same for the way back.
func PathTo(m topology.Membership, peer topology.Node, subnet netip.Prefix) Path {
	if m.Self.SharesAddrWith(peer) {
		return NoPath
	}
	if m.Tunnel.AllowsPlainRoutes() && m.Self.SharesLinkWith(peer, model.FamilyOf(subnet.Addr())) {
		return Direct
	}
	t := TransportOf(m.Tunnel)
	if t == nil || t.obstacle(m.Self, peer) != "" {
		return NoPath
	}
	return Path(t.Traits().Kind)
}

// NoPathFix says what the operator can do about a peer for which PathTo returns NoPath.
func NoPathFix(m topology.Membership, peer topology.Node) string {
	if m.Self.SharesAddrWith(peer) && m.Self.Inside.IsValid() {
		return `give each node its own cluster.address, or write "advertise" there if they share a conflist`
	}
	if m.Self.SharesAddrWith(peer) {
		return "both nodes have run with that address, so set cluster.interface to a link on which each has its own"
	}
	if t := TransportOf(m.Tunnel); t != nil {
		return t.obstacle(m.Self, peer)
	}
	return `put the nodes on one link, or leave out "tunnel": "never"`
}

// UsesTunnel reports whether the path to any of a peer's subnets leads through the tunnel.
func UsesTunnel(m topology.Membership, peer topology.Node) bool {
	return slices.ContainsFunc(peer.Subnets, func(subnet netip.Prefix) bool { return PathTo(m, peer, subnet).IsTunnel() })
}
