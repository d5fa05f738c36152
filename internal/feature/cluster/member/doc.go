// Package member keeps this node in its cluster networks. It is the part of that feature which
// talks to Nomad's API, so only the agent links it.
//
// The agent runs one member (member.go) for each network (duty.go). A member wakes (loop.go) when the journal
// or a change marker moves, when its own variable or the host's underlay changes, when a call asks for it,
// or when something falls due. It then takes one step (step.go):
//
//   - settings.go finds out which settings are in force, and change.go changes them once all nodes ask for that.
//   - learn.go reads what the other nodes have published into the directory.
//   - underlay.go chooses the link and the addresses at which the other nodes reach this one.
//   - hold.go claims this node's subnets, and publishes its addresses and its workload (workload.go).
//   - awareness.go finds out which peers have heard of this node, and tells them that it has heard of them.
//   - restore.go writes back what the servers have lost, and answers roll calls.
//   - apply.go hands the directory to the reconciler, which writes the ledger and the kernel.
//   - calls.go answers the ADDs that wait until the other nodes can know their containers.
//   - report.go logs what is wrong, and keeps the status file that doctor reads.
//
// Whatever fails, the host keeps what it has, and verify.go has lost files written anew. Beside the member,
// departures.go releases the nodes that Nomad has forgotten, and policy.go follows the policy's variable.
// The package also has the agent's commands `nodes` and `release`.
//
// # After a restore
//
// An agent that finds an older journal than it has seen lists all nodes, and writes its own record again. It
// then writes back the lost records of the nodes that follow it, in rounds that each reach four times as far.
//
// A node that is about to make its first claim calls a few others, which answer once they have written back all
// that they know. If none answers, it waits for as long as running agents need to write their own records. It
// then picks its subnet at random.
//
// A writer may die before it has told anyone, and whoever edits a variable by hand tells nobody. So each agent
// also lists all nodes about every ten minutes, and reads faulty variables again until they are mended.
package member
