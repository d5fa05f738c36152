package member

import (
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/nomad"
)

// Feature is the cluster network together with the part that talks to Nomad's API. Only the agent lists it.
type Feature struct{ cluster.Feature }

var (
	_ nomad.Source           = Feature{}
	_ duty.Bringer           = Feature{}
	_ command.AgentCommander = Feature{}
)
