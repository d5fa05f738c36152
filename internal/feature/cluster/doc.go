// Package cluster is the feature behind the key "cluster": one network across many nodes.
//
// Each node claims a subnet of the network's ranges in Nomad's variables. The agent does all the
// talking, and hands what it learns to a transaction as a Mesh: the node's membership and its peers.
// The ledger keeps that on disk, so a node starts containers after a reboot with neither its agent
// nor the servers. An ADD reads only the membership.
//
// The folder has these packages:
//
//	cluster   how the feature takes part in a transaction: its key, files, guards and desired state;
//	          and doctor's checks and the metrics
//	topology  the values: nodes, their subnets, and the path to each
//	overlay   what the kernel gets: routes, tunnels, and the table that guards them
//	registry  the variables in which the nodes find each other
//	member    the agent's side: joining, following the peers, and its commands
//
// Only registry and member talk to Nomad, and the plugin links neither.
package cluster
