package serve

import (
	"context"

	"nomad-bridge-cni/internal/core/answer"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/services/remote"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
	"nomad-bridge-cni/internal/nomad/local"
)

var (
	_ answer.Giver     = Feature{}
	_ answer.WayFinder = Feature{}
)

// Answers implements answer.Giver.
func (f Feature) Answers(a duty.Agent) []inquiry.Responder {
	share := func(context.Context) (remote.Share, error) {
		if config, known := readConfig(a); known && config == nil {
			return remote.Share{}, nil
		}
		return remote.ShareOf(f.keeper.View().All(), local.RunningNodeID()), nil
	}
	return []inquiry.Responder{inquiry.Respond(remote.ShareQuestion, share)}
}

// WayToNomad implements answer.WayFinder.
func (f Feature) WayToNomad(a duty.Agent) *nomad.Config {
	config, _ := readConfig(a)
	if config == nil {
		return nil
	}
	return new(f.access.choose(a, config.Settings))
}
