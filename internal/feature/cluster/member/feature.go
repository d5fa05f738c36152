package member

import (
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/nomad/local"
)

// Feature is the cluster network together with the part that talks to Nomad's API. Only the agent lists it.
type Feature struct{ cluster.Feature }

var (
	_ local.Source               = Feature{}
	_ duty.Bringer               = Feature{}
	_ hostcommand.AgentCommander = Feature{}
)
