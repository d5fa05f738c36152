package desired

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// guards returns the guards of 127.0.0.0/8 that the networks with IPv4 ask for. If a backend has a
// guard for model.EveryLink, its other guards are left out.
func guards(s Snapshot) (all []model.LoopbackGuard) {
	for _, n := range s.InForce() {
		if !n.Serves(model.IPv4) {
			continue
		}
		links := n.Guarded
		if links == nil { // the release that stored the network did not say
			links = []model.LinkPattern{model.EveryLink}
		}
		for _, link := range links {
			all = model.Union(all, model.LoopbackGuard{Backend: n.Backend, Link: link})
		}
	}
	slices.SortFunc(all, func(a, b model.LoopbackGuard) int {
		return cmp.Or(cmp.Compare(a.Backend, b.Backend), cmp.Compare(a.Link, b.Link))
	})
	redundant := func(g model.LoopbackGuard) bool {
		return g.Link != model.EveryLink && slices.Contains(all, model.LoopbackGuard{Backend: g.Backend, Link: model.EveryLink})
	}
	return slices.DeleteFunc(slices.Clone(all), redundant)
}

// formerGuards returns guards for the links, in a backend that is in use for IPv4. If none is, there
// is no chain to hold them.
func formerGuards(rules model.Rules, links []model.LinkPattern) (all []model.LoopbackGuard) {
	var backend model.Backend
	switch {
	case rules.Uses(model.NFTables, model.IPv4):
		backend = model.NFTables
	case rules.Uses(model.IPTables, model.IPv4):
		backend = model.IPTables
	default:
		return nil
	}
	for _, link := range links {
		all = append(all, model.LoopbackGuard{Backend: backend, Link: link})
	}
	return all
}
