// Package tables describes the two nftables tables that enforce the policy of a realm, whichever
// backend its networks have. A realm is the networks that name one policy file.
//
// The bridge table ties each address to one veth, so that the inet table can go by addresses:
//
//	prerouting    drops a container's frame unless its MAC and address belong to its veth
//	forward       gives a container only the frames that are addressed to it
//	output        does the same for the host's frames
//
// br_netfilter then takes a bridged packet to the inet table, as routing does for every other.
// There an established connection passes at once. A new one meets these chains:
//
//	prerouting    on ptp networks, drops a source address that does not belong to the veth
//	input         screens a packet for the host, and judges it by its source's egress rules
//	forward_out   does the same for a packet that is forwarded
//	forward_in    then judges that one by its target's ingress rules
//	screen        stops a container that is not known yet, and anyone who uses a known one's address
//	deny_*        counts, notes and drops what the policy forbids
//	audit_*       then note what the rules whose own mode is "audit" would forbid
//	count_*       count the connections that have passed, in the sets of counts.go
//	source_ports  on a cluster network, lets other nodes tell a masqueraded container from the host
//
// A connection that a review has ended is the exception among the established: ended.go stops it.
//
// Unless the policy only audits, both tables give what they let pass a pass mark, for the guard
// outside netfilter. passmark.go has those chains, and gate.go the set that holds them back after a flush.
//
// Rules depend only on the policy and the networks. A container is a few set elements, and
// without them it is closed. So [Of] finds a container's elements without parsing the policy.
// An ADD's first transaction closes the network to unknown addresses, and its second makes the container known.
//
// The entries of a policy are grouped into buckets, each with a set of its own (layout.go). So a new
// connection meets about twice the square root of their number.
//
// Each node judges both halves of a connection between nodes, so the containers of other nodes are in
// the same sets as its own. Its own end's job is always true, so a node that lags behind opens nothing
// as long as the other does not. An address of the range that is in no set is refused.
//
// domains.go has egress by name, whose elements come from the resolver's answers and time out. resolver.go
// lets a limited container ask that resolver.
//
// peer.go is the only file that tells the kinds of peer in a "from" or "to" apart. A new kind gets a
// name there, a place in each checkpoint where it can apply, and a case in grant.matches.
//
// [ObserveOrphans] finds the tables that must stay although their realm is lost, [Of] says what the tables
// should hold, and [Explain] says what their differences mean.
package tables
