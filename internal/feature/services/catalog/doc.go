// Package catalog has Nomad's services as values: their names, their instances, and the addresses that this
// node has given them. It decides which instances get traffic, and does no I/O.
//
// It builds for every operating system, so that a tool on a laptop can show the same list as a node.
package catalog
