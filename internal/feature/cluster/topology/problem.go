package topology

import (
	"fmt"
)

// ProblemKind says what a problem is about.
type ProblemKind string

// The kinds of problem.
const (
	// ServersProblem means that Nomad does not answer. What is known stays in force.
	ServersProblem ProblemKind = "servers"
	// AccessProblem is a token that lacks a right, or a wrong address or certificate.
	AccessProblem ProblemKind = "access"
	// SettingsProblem means that this node's configuration differs from the cluster's.
	SettingsProblem ProblemKind = "settings"
	// HostProblem is something on this machine, such as a network that overlaps a range.
	HostProblem ProblemKind = "host"
	// SubnetProblem means that this node cannot get a subnet, or has lost it.
	SubnetProblem ProblemKind = "subnet"
	// CloneProblem means that two machines have used one node ID.
	CloneProblem ProblemKind = "clone"
	// VariableProblem is a Nomad Variable that is damaged, foreign or missing, or whose content cannot be right.
	VariableProblem ProblemKind = "variable"
	// PathProblem means that there is no way to a peer.
	PathProblem ProblemKind = "path"
	// PolicyProblem means that the policy variable is faulty or missing.
	PolicyProblem ProblemKind = "policy"
)

// ProblemKinds lists them all.
var ProblemKinds = []ProblemKind{
	ServersProblem, AccessProblem, SettingsProblem, HostProblem, SubnetProblem, CloneProblem, VariableProblem, PathProblem, PolicyProblem,
}

// Problem is something that the operator should know of. Its text may come from other machines.
type Problem struct { //nolint:errname // it is mostly listed, and only at times returned
	Kind  ProblemKind `json:"kind"`
	Cause string      `json:"cause"`
	Fix   string      `json:"fix"`
}

// Problemf returns a problem with a formatted cause.
func Problemf(kind ProblemKind, fix, format string, args ...any) Problem {
	return Problem{kind, fmt.Sprintf(format, args...), fix}
}

func (p Problem) Error() string { return p.Cause + "; " + p.Fix }

// Repeats reports whether both problems say the same. Without the servers, or without a right,
// every request fails with a cause of its own, so those problems are told apart by their fix.
func (p Problem) Repeats(o Problem) bool {
	if p.Kind == ServersProblem || p.Kind == AccessProblem {
		return p.Kind == o.Kind && p.Fix == o.Fix
	}
	return p == o
}
