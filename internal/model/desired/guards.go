package desired

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// guards returns the guards of 127.0.0.0/8 that the networks with IPv4 ask for. One for every link
// stands in for the rest of its backend's.
func guards(s Snapshot) (all []model.Guard) {
	for _, n := range s.InForce() {
		if !n.Serves(model.IPv4) {
			continue
		}
		links := n.Guarded
		if links == nil { // the release that stored the network did not say
			links = []model.LinkPattern{model.EveryLink}
		}
		for _, link := range links {
			all = model.Union(all, model.Guard{Backend: n.Backend, Link: link})
		}
	}
	slices.SortFunc(all, func(a, b model.Guard) int {
		return cmp.Or(cmp.Compare(a.Backend, b.Backend), cmp.Compare(a.Link, b.Link))
	})
	return slices.DeleteFunc(slices.Clone(all), func(g model.Guard) bool {
		return g.Link != model.EveryLink && slices.Contains(all, model.Guard{Backend: g.Backend, Link: model.EveryLink})
	})
}

// formerGuards returns guards for the links, if some backend is in use for IPv4 to hold them.
func formerGuards(rules model.Rules, links []model.LinkPattern) (all []model.Guard) {
	for _, backend := range []model.Backend{model.NFTables, model.IPTables} {
		if !rules.Uses(backend, model.IPv4) {
			continue
		}
		for _, link := range links {
			all = append(all, model.Guard{Backend: backend, Link: link})
		}
		break
	}
	return all
}
