// Package nftables is the nftables backend. It describes two tables for package nft to write.
//
// The table nomad_cni holds the rules of package firewall, and the port mappings. Those are
// elements of hash maps behind a fixed set of rules, so a packet's cost does not depend on
// the number of containers. A packet meets these chains:
//
//	prerouting    sends a new connection to a local address through the maps (DNAT)
//	output        does the same for the host's own clients
//	loopback      at the host, drops what comes from or goes to 127.0.0.0/8
//	guard         while forwarding, drops the clients that may not connect, and clamps the MSS
//	postrouting   masquerades
//
// Rules and mappings that may serve a container whose record is lost are called orphans. The
// [Syncer] leaves them in place until the caller knows that there is no such container.
//
// The table nomad_cni_transit exists on either backend. Containers need the host-wide switch for
// forwarding, which would also join all of the host's own networks. So this table drops what
// passes from one of those to another:
//
//	forward   accepts a container's packet, and sends any other to its family's chain
//	from_v4   goes on if the packet came in from one of the host's networks
//	to_v4     drops it if it also leaves for one
//
// The host's networks are the links that it had when we turned forwarding on, and any network
// card, VLAN or bond that it gets later. Any other new link, such as a bridge or a tunnel, is
// taken for that of a Docker, libvirt or VPN which would have turned forwarding on itself.
package nftables
