// Package policy is the feature behind the key "policyFile": which jobs may connect to which.
// docs/policy.md describes it for operators.
//
// The networks that name one policy file form a realm. The ledger keeps each realm with the last
// good text of its file, so a typo or a deleted file changes nothing that is in force. A transaction
// reads the file under the host lock, so an older text can never follow a newer one.
//
// A policy is judged twice, and tests with real packets hold the two together. Package spec reads the
// file, and judges a connection in Go. Package tables makes the same judgement as nftables tables, and
// describes the packet's path through them. This package does not know what a rule can say.
//
// Established connections pass the tables unjudged. So whenever the tables come to forbid more, a
// review ends the connections that they would no longer allow.
//
// # Files
//
// feature.go lists the interfaces that Feature implements. A transaction meets these files in order:
//
//	key.go           reads the key, and refuses a network whose packets could get round a policy
//	stored.go        loads the realms from the ledger, as a Part (part.go), and later stores them
//	                 (files.go), together with the labels on the veths (labelling.go)
//	edits.go         puts a network under a file, or takes it out, as a call or the
//	                 conflists on disk (choices.go) say, unless the call is outdated (retired.go)
//	follow.go        brings back what the ledger has lost (recover.go), reads the policy files that
//	                 are due (source.go), and finds the stock plugins' containers (unrecorded.go)
//	validate.go      refuses a container or a network that the policy could take for another, and
//	                 a job whose identity is in doubt (identity.go)
//	desired.go       asks for the tables of each realm, with its members (realms.go)
//	guard.go         asks for the guard that closes a realm while its tables are gone (guard_*.go)
//	review.go        after the lock, ends what is now forbidden (fate.go, connections.go)
//
// On a cluster network, nodes.go has a new container, and a new policy, wait for the other nodes.
//
// Egress by name has two writers: a transaction in names.go, and the agent's resolver in gatekeeper*.go.
// They meet in the files of package lookups.
//
// The operator's side is in command*.go for `policy` and its subcommands, doctor*.go, metrics.go, and
// duty.go for the agent. `policy apply` and the agent share apply.go.
// The commands that only look are in package inspect, and command_view.go gives them this node's facts.
//
// The kernel counts the connections that pass and the packets that are denied. traffic_collect.go moves those
// counts into package logbook, traffic_change.go does so before a transaction changes their meaning, and
// command_traffic.go reads them for the commands.
//
// No call tells of an allocation that uses another network, or none. Package census asks Nomad about
// those, census.go gets its answer, and bypass.go judges it.
//
// # A new kind of peer
//
// A peer is one item of a "from" or "to". A new kind that its own text fully describes touches two files:
//
//	spec/peer.go     its constant, how it is parsed, whom it matches, and its words
//	tables/peer.go   where in the tables it is tried, and the expressions that match it
//
// If its addresses are learnt at run time, they must also be stored, so that they outlast a flush and a
// review knows them. names.go shows how.
package policy
