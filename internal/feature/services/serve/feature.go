package serve

import (
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
)

// Feature is service names and addresses together with the parts that talk to Nomad and answer queries. Only the
// agent lists it.
type Feature struct {
	services.Feature
	keeper     *Keeper
	nameserver *nameserver
	access     *access
}

var _ duty.Bringer = Feature{}

// NewFeature returns one that has read nothing yet.
func NewFeature() Feature {
	return Feature{keeper: newKeeper(), nameserver: &nameserver{}, access: &access{}}
}

// Duties implements duty.Bringer.
func (f Feature) Duties(a duty.Agent) []duty.Duty {
	f.keeper.agent = a
	return []duty.Duty{
		followConfig(a, f.keeper.run, f.keeper.forget),
		whileConfigured(a, f.followNomad(a)),
	}
}

// Store implements reconcile.Feature. All that this node learns of other nodes' ports passes through one of the
// agent's transactions, so the keeper takes it from there.
func (f Feature) Store(h *reconcile.Host, c reconcile.Change) error {
	f.keeper.sawChange(c)
	return f.Feature.Store(h, c)
}
