// Package registry keeps a cluster network's nodes in Nomad Variables. It knows nothing of
// the host. Below nomad-bridge-cni/NETWORK/ there are:
//
//	settings             what all nodes must agree on, and its revision
//	nodes/SHARD/SUBNET   one node's record: its claim, its addresses and, if the others need it, its workload
//	journal              the latest changes of those records
//	bells/SHARD          a change marker, rewritten after a change in that shard that the journal lacks
//	bells/call           a change marker that asks agents to answer a roll call
//	clients/SUBNET       a node's receipt that these servers have known its Nomad client
//	answers/SUBNET       rewritten by a node that has seen a roll call for it
//	bells/confirm        a change marker that asks all agents to confirm that they are up to date
//	confirmations/SUBNET rewritten by a node that has done so
//
// The records are the truth, and a claim is the check-and-set that creates one, or takes over a released
// one. A release marks a record and does not delete it, so that no late write can create it again.
// Package journal carries the records' changes to every node.
//
// A restored snapshot brings old records back. Each record has a sequence number, so readers ignore
// those, and write the newer ones again.
//
// A Registry has no state. A Directory adds what one process has read of the nodes.
//
//	record.go      a node's record, and which of two is the later
//	directory.go   what is known of each record
//	read.go        takes in the records that have been read
//	change.go      the journal's items
//	claim.go       writes this node's record, and releases another's
//	release.go     finds the claims that an operator may release
//	networks.go    finds the networks without a conflist
//	announce.go    tells the other nodes of those writes
//	restore.go     writes back what the servers have lost
//	clients.go     releases the nodes that Nomad has forgotten
//	settings.go    reads and writes the settings
//	rollcall.go    finds out whose agents run
//	awareness.go   finds out who has heard of this node
package registry
