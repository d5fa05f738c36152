// Package inspect answers an operator's questions about a policy, and prints the answers. It knows nothing
// of the host, and builds on every system. A [Source] gives it the facts: package policy is one for a node, and
// package remote for a cluster.
//
//	check.go     `policy check`
//	explain*.go  `policy explain`
//	graph.go     `policy graph`
//	drops.go     `policy drops`
//	flows.go     `flows`
//	suggest.go   `policy suggest`
//	drawing.go   Mermaid and DOT
//	change.go    who would lose or gain what under another policy
//	facts.go     what a node tells of itself, and the realm that many nodes add up to
//	warnings.go  the parts of a policy that have no effect
package inspect
