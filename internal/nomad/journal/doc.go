// Package journal carries changes from each node to all others, through Nomad Variables. It knows nothing
// of what the nodes say. Below the directory of a [Channel] there are:
//
//	nodes/SHARD/NAME   one node's record
//	journal            the latest changes of those records
//	bells/SHARD        a change marker, rewritten after a change in that shard that the journal lacks
//
// The records are the truth. The journal only saves requests: one read of it brings all recent changes. A
// reader that has lost its place in it lists the records instead, and reads those that have changed.
//
// Any server may answer a reader, since each answer is checked against an index that it must have
// reached. So following needs no leader. Writes do, and so do the reads that a decision rests on.
//
// A writer appends to the journal by check-and-set, and rewrites a change marker if it keeps losing that race.
// A restored snapshot ends no blocking query, so a reader waits for the journal only a few seconds at a time.
//
// A user of the package defines a record and a [Change], and keeps the records that it has read in a
// [Replica]. A [Follower] keeps that up to date, announces this process's own writes, and notices a restored
// snapshot. It is told of news by the loops of a [Listener], which run beside it.
//
//	channel.go    the paths, and which server answers
//	journal.go    the journal's variable
//	markers.go    the change markers
//	follow.go     follows the journal and the markers
//	read.go       lists and reads records
//	announce.go   tells the other nodes of a write
//	listen.go     waits for news, at a pace that the servers can bear
package journal
