package toolcommand

import "nomad-bridge-cni/internal/nomad/inquiry"

// StatusQuestion is the one that `status` asks, and that every agent answers.
var StatusQuestion = inquiry.Question[Status]{Topic: "status"}

// Status is how a node is.
type Status struct {
	// Faults are the reasons for which the agent's /healthz fails.
	Faults []string `json:"faults"`
	// Containers counts the running ones.
	Containers int     `json:"containers"`
	Inputs     []Input `json:"inputs"`
	// Findings are doctor's, with the errors first.
	Findings []Finding `json:"findings"`
}

// Finding is one of doctor's, without its details.
type Finding struct {
	Severity string `json:"severity"`
	Code     string `json:"code"`
	Network  string `json:"network,omitempty"`
	Cause    string `json:"cause"`
	Fix      string `json:"fix"`
}

// IsError reports whether something is broken now.
func (f Finding) IsError() bool { return f.Severity == "error" }

// Shorter implements inquiry.Shortener.
func (s Status) Shorter() (Status, bool) {
	s.Findings = s.Findings[:len(s.Findings)/2]
	return s, len(s.Findings) > 0
}
