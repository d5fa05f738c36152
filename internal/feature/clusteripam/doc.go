// Package clusteripam is a CNI IPAM plugin that keeps one pool of addresses for a whole cluster in
// Nomad Variables. Package pool has the protocol.
//
// An ADD needs Nomad's servers. A DEL only withdraws the claim in the node's journal, and whichever
// call next reaches the servers settles it there. A claim that never gets its DEL is tidied by its
// own node, on proof that no namespace has its addresses.
//
// A restore of Nomad's servers forgets leases. So an ADD asks the LAN about each address before it
// hands that out, and a node that finds its marker changed writes its leases back.
//
// The marker is a variable that a node writes after each change, and whose index it keeps in its journal.
// A restore that undoes the change undoes that write too, so one read tells the node whether to compare
// its journal with the pool.
//
//	plugin.go     the CNI commands
//	budget.go     how long each may keep a node waiting
//	journal.go    the node's own files
//	tidy.go       the claims that got no DEL
//	lan.go        who really has an address
//	marker.go     how a node notices a restore
//	duty.go       the agent's watch for one
//	commands.go   the operator's commands, which use the same variables as the plugin's calls
package clusteripam
