package census

import (
	"nomad-bridge-cni/internal/core/answer"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// Feature is the policy together with the part that talks to Nomad's API, and its say in the resolver. Only the agent lists it.
type Feature struct {
	policy.Feature
	*policy.Gatekeeper
	taker *taker
}

var (
	_ answer.Giver               = Feature{}
	_ answer.InputReporter       = Feature{}
	_ duty.Bringer               = Feature{}
	_ hostcommand.AgentCommander = Feature{}
	_ model.LookupJudge          = Feature{}
	_ nomad.User                 = Feature{}
)

// NewFeature returns one that has asked nothing yet.
func NewFeature() Feature {
	t := newTaker()
	gatekeeper := policy.NewGatekeeper(ledger.Store{Dir: ledger.DefaultDir})
	return Feature{Feature: policy.Feature{CensusTaker: t}, Gatekeeper: gatekeeper, taker: t}
}

// UseNomad implements nomad.User.
func (f Feature) UseNomad(config *nomad.Config) { f.taker.flags = config }
