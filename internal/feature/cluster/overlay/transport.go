package overlay

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Transport is a kind of tunnel: how packets reach a peer that no plain route leads to. Each has one
// link for each network, and sends UDP to the cluster's port. Only prune and open change the kernel.
type Transport interface {
	// Traits returns what is the same in every network.
	Traits() Traits
	// Arriving returns an outer packet as it comes in from a peer, for doctor to follow through the firewalls.
	Arriving(m topology.Membership, peer topology.Node) trace.Packet

	// overhead returns how many bytes the tunnel adds to each packet of a node.
	overhead(n topology.Node) int
	// publish returns what the other nodes must be told of this one. The node comes with the addresses
	// and the MTU of carrier, which is the link that leads to them.
	publish(self topology.Node, carrier model.Link) topology.Node
	// obstacle returns what the operator must change before two nodes can have a tunnel, or "" if
	// nothing. It must not depend on which of them asks.
	obstacle(self, peer topology.Node) (fix string)
	// nextHop returns the gateway of the route to a peer's subnet, or the zero address if that needs none.
	nextHop(peer topology.Node, subnet netip.Prefix) netip.Addr
	// guardOuterPackets adds the rules for the tunnel's own packets to a network's table. The rules
	// that it gives to arriving come before connection tracking.
	guardOuterPackets(b *builder, arriving nft.AddRule)

	// prune deletes each link of this kind that none of the memberships can use as it is.
	prune(r *run, users []topology.Membership)
	// open makes a network's link, brings it up, and tells it of the peers.
	open(r *run, m topology.Mesh, keys Keys) tunnel
}

// Traits are the constants of a Transport.
type Traits struct {
	// Kind is the kernel's name for the kind of link. Operators see it as the path to a peer.
	Kind string
	// LinkPrefix begins the name of each of its links.
	LinkPrefix string
	// DefaultPort is its UDP port, unless the configuration names another.
	DefaultPort uint16
	// Pinned means that its packets pass only on the cluster's interface, wherever the host's routes lead.
	Pinned bool
	// Modules are the kernel's modules without which it cannot work.
	Modules []string
	// Encrypts means that each node has a key, and that no container's packet may reach a peer in another way.
	Encrypts bool
}

// transports has every transport, with the values of the key "tunnel" that choose it.
var transports = []struct {
	Transport
	chosenBy []topology.Tunnel
}{
	{vxlan{}, []topology.Tunnel{topology.TunnelAuto, topology.TunnelAlways}},
	{wireguard{}, []topology.Tunnel{topology.TunnelWireGuard}},
}

// TransportOf returns the transport that a value of the key "tunnel" chooses, or nil for a network without a tunnel.
func TransportOf(tunnel topology.Tunnel) Transport {
	for _, t := range transports {
		if slices.Contains(t.chosenBy, tunnel) {
			return t.Transport
		}
	}
	return nil
}

// Encrypts reports whether a value of the key "tunnel" chooses a transport that does.
func Encrypts(tunnel topology.Tunnel) bool {
	t := TransportOf(tunnel)
	return t != nil && t.Traits().Encrypts
}

// Tunnels returns the values that the key "tunnel" may have.
func Tunnels() (values []topology.Tunnel) {
	for _, t := range transports {
		values = append(values, t.chosenBy...)
	}
	return append(values, topology.TunnelNever)
}

// DefaultPort returns the default of the key "port". The nodes compare their ports even in a network
// without a tunnel, which therefore has the port of the default tunnel.
func DefaultPort(tunnel topology.Tunnel) uint16 {
	t := TransportOf(tunnel)
	if t == nil {
		t = TransportOf(topology.TunnelAuto)
	}
	return t.Traits().DefaultPort
}

// Publish returns what the other nodes must be told of a node that has the addresses and the MTU of carrier.
func Publish(c topology.Cluster, self topology.Node, carrier model.Link) topology.Node {
	if t := TransportOf(c.Tunnel); t != nil {
		return t.publish(self, carrier)
	}
	return self
}

// ContainerMTU returns the MTU of a node's containers. It leaves room for the tunnel whether or not
// a peer needs one yet.
func ContainerMTU(c topology.Cluster, n topology.Node) int {
	const leastForIPv6, greatest = 1280, 65535
	mtu := min(n.MTU, greatest)
	if t := TransportOf(c.Tunnel); t != nil {
		mtu -= t.overhead(n)
	}
	if c.Serves(model.IPv6) {
		return max(mtu, leastForIPv6)
	}
	return mtu
}

// Links returns the names of the links that a network's routes lead through.
func Links(m topology.Membership) []string {
	if t := TransportOf(m.Tunnel); t != nil {
		return []string{m.Interface, linkName(t, m.Network)}
	}
	return []string{m.Interface}
}

// LinkOf returns the name of the link on which a path begins. The path must not be NoPath.
func LinkOf(m topology.Membership, path Path) string {
	if path.IsTunnel() {
		return linkName(TransportOf(m.Tunnel), m.Network)
	}
	return m.Interface
}

// linkName returns the name of a transport's link in a network.
func linkName(t Transport, network string) string {
	return t.Traits().LinkPrefix + topology.ShortName(network)
}
