package member

import (
	"nomad-bridge-cni/internal/core/answer"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/nomad/local"
)

// Feature is the cluster network together with the part that talks to Nomad's API. Only the agent lists it.
type Feature struct{ cluster.Feature }

var (
	_ local.Source               = Feature{}
	_ answer.Giver               = Feature{}
	_ answer.RecordHolder        = Feature{}
	_ duty.Bringer               = Feature{}
	_ hostcommand.AgentCommander = Feature{}
)
