// Package topology holds the values of a cluster network. It does no I/O, and knows no kind of tunnel.
//
//	Cluster         what all nodes agree on: the ranges, and when to use a tunnel
//	Node            one machine: its subnets, and the addresses at which the others reach it
//	Membership      a Cluster and this machine's Node, which is all that an ADD needs
//	Mesh            a Membership and the peers, which are the other nodes
//	PeerContainers  while any node is under a policy, the containers and mapped ports of one peer
//
// Each range is cut into subnets of one size. A node's subnets have the same place in every range,
// which is called its slot, so one check-and-set claims them all.
//
// The JSON tags are released formats, both in the ledger and in Nomad's variables.
package topology
