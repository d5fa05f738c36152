// Package remote is the policy's part of nomad-bridge. It asks the agents for their facts, and is the inspect.Source of
// a whole cluster. Package census has the agents' side. It builds on every system.
//
//	questions.go   what the agents are asked
//	survey.go      which policies are in force where, and which jobs run under them
//	view.go        the views that `check`, `graph` and `explain` work on
//	push*.go       `policy push`
//	flows.go       the flows that `flows` and `policy suggest` work on
//	drops.go       `policy drops`
package remote
