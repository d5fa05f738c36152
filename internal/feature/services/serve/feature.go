package serve

import (
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/services"
)

// Feature is service names and addresses together with the parts that talk to Nomad and answer queries. Only the
// agent lists it.
type Feature struct {
	services.Feature
	keeper *Keeper
}

var _ duty.Bringer = Feature{}

// NewFeature returns one that has read nothing yet.
func NewFeature() Feature { return Feature{keeper: &Keeper{}} }

// Duties implements duty.Bringer.
func (f Feature) Duties(a duty.Agent) []duty.Duty {
	f.keeper.agent = a
	return []duty.Duty{
		whileConfigured(a, f.keeper.run),
	}
}
