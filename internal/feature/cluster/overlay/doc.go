// Package overlay is what the kernel gets for a cluster network: routes to the peers, a tunnel, and
// an nftables table that guards both.
//
// Each peer's subnet has one route. It leads to the peer's own address if that is on the same link,
// and otherwise through the network's tunnel. The rest of each range is unreachable. Under a
// policy, containers' connections to a peer's own address take the tunnel too, by a mark and a
// routing rule.
//
// A transaction uses the package in three stages, so that no tunnel is ever without its guard: Prune
// removes the tunnels that must go, Tables are written, and Routes opens the tunnels and the routes.
//
//	transport.go       the Transport interface, and the list of its implementations
//	vxlan*.go          the only Transport
//	path.go            whether a peer gets a plain route, the tunnel, or neither
//	sync.go            Prune and Routes
//	tunnel.go          the settings that every tunnel's link needs
//	routes.go          the routes
//	routing_rules.go   the routing rules
//	table*.go          the nftables table
//
// Each network has its own table, whichever backend it has. The table admits the tunnel's packets
// from peers only, drops forged sources in the network's ranges, and keeps addresses from being
// masqueraded between nodes. A packet meets these chains:
//
//	prerouting    before connection tracking, drops a source in the ranges that has no route back
//	to_tunnel     from there, admits the tunnel's outer packets, if a peer has sent them
//	from_tunnel   from there, admits the inner packets, if their source is on another node
//	to_nodes      marks a container's connections to other nodes, which routes them into the tunnel
//	forward       lets only this node's containers start connections to those of other nodes
//	output        lets the tunnel's outer packets leave only on the cluster's interface
//	postrouting   keeps a container's source address, and gives the host's own clients the gateway's
//
// The rules depend only on this node's membership. A peer is an element or two of a set.
package overlay
