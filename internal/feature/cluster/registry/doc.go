// Package registry keeps a cluster network's nodes in Nomad Variables. It knows nothing of
// the host. Below nomad-bridge-cni/NETWORK/ there are:
//
//	settings             what all nodes must agree on, and its revision
//	nodes/SHARD/SUBNET   one node: its claim, its addresses and, while any node is under a policy, its workload
//	bells/SHARD          a change marker, rewritten after each change in that shard
//	bells/call           a change marker that asks agents to answer a roll call
//	answers/SUBNET       rewritten by a node that has seen a roll call for it
//
// A claim is the check-and-set that creates a node's variable, or takes over a released one.
//
// A blocking list wakes on a write to any variable, and returns a line for each that it covers.
// So agents wait on the few markers, list only a shard whose marker has changed, and read only
// what has changed in it. Only a marker's index counts, which each write raises.
//
// A Registry has no state. A Directory adds what one process has read of the nodes.
package registry
