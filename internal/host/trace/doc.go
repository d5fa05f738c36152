// Package trace finds out what becomes of a packet on this host. It changes nothing, and has three tools.
//
// A Firewall simulates a Packet's way through both variants of iptables and through other
// programs' nftables tables. That reaches paths which no real packet from this host can take, such
// as that of a client on the LAN. A request to a mapped port passes these stages:
//
//	from outside:  Arrival > the port mappings > Translated > routing > Forward > Departure > Masquerade
//	from the host: Output  > the port mappings > OutputTranslated > Departure > Masquerade
//
// The reply to the host's own request comes back through Input. A packet may have fields that are
// unknown, and a rule may have matches that the simulator does not know. Such a rule may or may
// not apply. It never counts as a drop, and if it might have let the packet pass, a later drop
// is Doubtful.
//
// Routing asks the kernel where the routing rules (`ip rule`) would send a container's packets,
// with the marks that the Firewall says they carry.
//
// Send sends real packets, and says what came back.
package trace
