package member

import (
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
)

// Feature is the part of the cluster network that talks to Nomad's API. Only the agent lists it.
type Feature struct{}

var (
	_ duty.Bringer           = Feature{}
	_ command.AgentCommander = Feature{}
)
