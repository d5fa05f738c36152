// Package census asks Nomad's API about the allocations on this node, for the policy. Only the agent's
// program links it.
//
// A CNI call cannot show two things: an allocation that never uses a network of ours, and a job that
// has named itself falsely. A census shows both. Package policy judges the first, and the agent's duty
// here mends the second.
//
// The allocations' IDs come from the client's own directory (allocdirs.go), and each is then read by
// its ID (taker.go). A listing would cost the servers a walk of the whole cluster, and would silently
// leave out the namespaces that the token may not read.
//
// access.go finds the ways to Nomad that the operator has set up. duty.go keeps a census for the running
// agent, and command.go takes one for the plugin's commands.
package census
