// Package policy is the feature behind the key "policyFile": which jobs may connect to which.
//
// The networks that name one policy file form a domain. The ledger keeps each domain with the last
// good text of its file, so a typo or a deleted file changes nothing that is in force. A transaction
// reads the file under the host lock, so an older text can never follow a newer one.
//
// The folder has four packages:
//
//	policy   how the feature takes part in a transaction: its key, files, guards and desired state
//	spec     the language: reading a file, and judging a connection by it in Go
//	tables   the same judgement as nftables tables, and the packet's path through them
//	admin    the operator's commands, doctor's checks, the metrics and the agent's duty
//
// Established connections pass the tables unjudged. So whenever the tables come to forbid more,
// review.go ends the connections that they would no longer allow.
package policy
