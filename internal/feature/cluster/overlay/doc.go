// Package overlay is what the kernel gets for a cluster network: routes to the peers, a tunnel, and
// an nftables table that guards both.
//
// Each peer's subnet has one route. It leads to the peer's own address if that is on the same link,
// and otherwise through the network's tunnel. The rest of each range is unreachable. A mapped port
// that a peer has listed is translated to its container here, and so takes the same route.
//
// A route has the smaller of the two nodes' MTUs. A VXLAN link learns nothing: its MAC follows from the
// node's subnet, and each peer has a fixed neighbour entry and a fixed forwarding entry.
//
// A transaction uses the package in three stages, so that no tunnel is ever without its guard: Prune
// removes the tunnels that must go, Tables are written, and Routes opens the tunnels and the routes.
//
//	transport.go       the Transport interface, and the list of its implementations
//	vxlan*.go          the Transport that does not encrypt
//	wireguard*.go      the one that does, and its keys
//	detour*.go         how packets for a peer's own addresses get into a tunnel that encrypts
//	path.go            whether a peer gets a plain route, the tunnel, or neither
//	sync.go            Prune and Routes
//	tunnel.go          the settings that every tunnel's link needs
//	carrier.go         the links on which a tunnel's own packets may pass
//	routes.go          the routes
//	routing_rules.go   the routing rules
//	routing_vpn.go     keeps the ranges and the detour ahead of a VPN's routing table
//	table*.go          the nftables table
//	flows.go           deletes the UDP flows to a port that leads elsewhere now
//
// Each network has its own table, whichever backend it has. The table admits the tunnel's packets
// from peers only, drops forged sources in the network's ranges, and keeps addresses from being
// masqueraded between nodes. A packet meets these chains:
//
//	prerouting    before connection tracking, drops a source in the ranges that has no route back
//	to_tunnel     from there, admits the tunnel's outer packets, if a peer has sent them
//	from_tunnel   from there, admits the inner packets, if their source is on another node
//	to_ports      translates a container's connection to a peer's mapped port
//	pass_mark     lets the outer packets' contents past the guard of a VXLAN link
//	output        lets the tunnel's outer packets leave only on the cluster's interface
//	no_relay      lets only this node and its containers start connections to those of other nodes
//	postrouting   keeps a container's source address, and gives the host's own clients the gateway's,
//	              or a low source port if they connect to a peer's own address
//
// Of those, a forwarded packet of a running connection meets only the first three.
//
// A network that encrypts has none of to_tunnel, pass_mark and output, and table_detour.go adds its own chains.
//
// The rules depend only on this node's membership. Peers and their ports are set elements.
package overlay
