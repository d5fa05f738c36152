// Package model holds the values that the other packages pass around. It does no I/O.
//
// # What is stored
//
// A Network is a conflist with the host's facts filled in: its backend, bridges, subnets, address
// pools and Access. The ledger stores the latest one of each name.
//
// An Attachment is one container on one network: its namespace, interfaces, addresses and ports,
// and the delegates' calls. Once stored, it is also called a record. It keeps a copy of the Network
// as its own ADD saw it, so an edit of the conflist reaches only later containers. Access is the
// exception: that of the stored network holds for all of its containers.
//
// An attachment's Phase says what it asks of the host:
//
//	Adding    An ADD is under way. It needs its network's chains and links.
//	Attached  It needs its subnets' rules, its ports, its veth and its routes as well.
//	Dead      Its container is proved gone. It needs nothing, but keeps its addresses.
//	Removing  Every rule and route that names it must go.
//
// The usual order is Adding, Attached, Removing. A failed ADD goes from Adding to Removing.
//
// Notes are what the ledger remembers of the host itself, such as the bridges that we have made.
//
// # What the host should have
//
// Package desired turns the stored values into three others, which are never edited afterwards:
//
//	Rules   The firewall: shared chains, subnets, guards and port mappings, for either backend.
//	Links   Bridges, host-side links, veths, routes and sysctls.
//	Zoning  What firewalld should hold.
//
// # Making it so
//
// A Syncer holds one such value. Its Diff compares the host with it, and its Apply changes the
// host to match. Both answer with a Report, which has the Drift that was found, each Failure with
// the networks that it concerns, and any work that is too slow for the host lock.
//
// # The packages below this one
//
// They are pure too, and an ADD goes through them in this order:
//
//	config   validates the runtime's input.
//	plan     adds the host's facts, and makes the Network and the Attachment.
//	desired  works out Rules, Links and Zoning from all that is stored.
//
// Package cnierr gives errors their CNI codes.
//
// The JSON tags in this package are part of a released format, which docs/records.md describes.
package model
