// Package clusteripam is a CNI IPAM plugin that keeps one pool of addresses for a whole cluster in
// Nomad Variables. Package pool has the protocol, and package journal has a node's own files.
//
// This package has the CNI commands, and decides how long each may keep a node waiting. An ADD needs
// Nomad's servers. A DEL only withdraws the claim in the journal, and whichever call next reaches
// the servers settles it there. A claim that never gets its DEL is tidied by its own node, on proof
// that no namespace has its addresses.
package clusteripam
