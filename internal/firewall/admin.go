package firewall

import (
	"slices"

	"nomad-bridge-cni/internal/model"
)

// AdminReading is one look at an admin chain.
type AdminReading struct {
	Family model.Family
	Name   string
	Rules  []string
	// Unread means that the chain has rules, which were too costly to read.
	Unread bool
	// Flushed means that our own rules around it were missing. Otherwise a rule that
	// has gone from the chain was deleted on purpose.
	Flushed bool
}

// FollowAdminChains returns what is known of the wanted admin chains after some
// readings, oldest first. It leaves out those of which there is nothing to know.
func FollowAdminChains(known []model.AdminChain, want []model.SharedChains, readings []AdminReading) (chains []model.AdminChain) {
	for _, shared := range want {
		same := func(c model.AdminChain) bool { return c.Family == shared.Family && c.Name == shared.AdminChain }
		chain := model.AdminChain{Family: shared.Family, Name: shared.AdminChain}
		if at := slices.IndexFunc(known, same); at >= 0 {
			chain = known[at]
		}
		for _, reading := range readings {
			if reading.Family == chain.Family && reading.Name == chain.Name {
				chain = reading.update(chain)
			}
		}
		if len(chain.Rules)+len(chain.Lost) > 0 && !slices.ContainsFunc(chains, same) {
			chains = append(chains, chain)
		}
	}
	return chains
}

func (r AdminReading) update(chain model.AdminChain) model.AdminChain {
	if r.Flushed {
		chain.Lost, chain.Rules = union(chain.Lost, chain.Rules), nil
	}
	if r.Unread {
		return chain
	}
	present := map[string]bool{}
	for _, rule := range r.Rules {
		present[rule] = true
	}
	chain.Rules, chain.Lost = r.Rules, slices.DeleteFunc(slices.Clone(chain.Lost), func(rule string) bool { return present[rule] })
	return chain
}
