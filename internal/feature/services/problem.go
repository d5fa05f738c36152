package services

import "nomad-bridge-cni/internal/core/survey"

// The codes of doctor's findings.
const (
	// NomadProblem means that the agent cannot follow Nomad's services, or only some of them.
	NomadProblem survey.Code = "services-nomad"
)

// Problem is something that the agent cannot overcome by itself. doctor reports it.
type Problem struct {
	Code  survey.Code `json:"code"`
	Cause string      `json:"cause"`
	Fix   string      `json:"fix"`
	// Warning means that it is no reason for /healthz to fail.
	Warning bool `json:"warning,omitempty"`
}
