// Package cluster is the feature behind the key "cluster": one network across many nodes.
//
// Each node claims a subnet of the network's ranges in Nomad's variables. The agent does all the
// talking, and hands what it learns to a transaction as a Mesh: the node's membership and its peers.
// The ledger keeps that on disk, so a node starts containers after a reboot with neither its agent
// nor the servers. An ADD's plan needs only the membership.
//
// The folder has these packages:
//
//	cluster   how the feature takes part in a transaction, in doctor and in the metrics
//	topology  the values: the ranges, the nodes and their subnets
//	overlay   what the kernel gets: routes, tunnels, and the table that guards them
//	registry  the variables in which the nodes find each other
//	member    the agent's side: joining, following the peers, and its commands
//
// Only registry and member talk to Nomad, and the plugin links neither. So doctor and the metrics
// read the files that the agent writes, and doctor runs the agent's program to ask about other nodes.
//
// In this package, feature.go is the place to start. A call goes through these files:
//
//	key.go, entry.go         read and check the key
//	localize.go              gives the configuration this node's subnets and MTU
//	load.go                  reads the ledger's files (files*.go) into a Part (part.go), or as few as an edit concerns
//	edits.go                 has the changes that the agent makes to the Part
//	store.go                 writes them
//	introduce.go             under a policy, waits until the agent has told the other nodes of a new
//	                         container, as a part of the node's workload (workload.go)
//
// A new kind of tunnel is a new file in overlay that implements overlay.Transport, as vxlan.go does,
// and a line in the list in overlay/transport.go, which gives it a value of the key "tunnel". If its
// peers must learn more of a node than its addresses, such as a public key, that is a new field of
// topology.Node. doctor.go lists the checks for doctor, and doctor_explain.go weighs what a probe has seen.
//
// A peer that joins, moves, leaves or lists other containers takes the fast path, and changes only its own
// set elements and routes. The digest leaves out other nodes' containers, so an ADD does not pay for them.
//
// # Why a node that lags behind opens nothing
//
// Each node judges both halves of a connection, and always knows its own container's job. So a forbidden
// connection would need both nodes to be wrong about the other end. introduce.go rules that out: the node
// of the newer of two containers has heard of both.
//
// A node that has not heard of a peer's mapped port takes a connection to it for one to that peer's host.
// It masquerades such connections to the source ports from model.FirstContainerPort, which the peer refuses
// at a mapped port. Every node keeps its own host's connections out of that range.
//
// A node that has not heard of a peer's address cannot do even that. So a node that joins or gains an address
// asks all others to confirm, and refuses at its mapped ports those that have not: see topology.Awareness.
package cluster
