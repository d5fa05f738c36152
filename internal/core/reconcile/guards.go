package reconcile

import (
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// A stock plugin turns route_localnet on and never off, so a link may need its guard long
// after its last container. A flush would take the only trace of that guard, were it not
// among the claims.

func linksOf(guards []model.Guard) (links []model.LinkPattern) {
	for _, guard := range guards {
		if !slices.Contains(links, guard.Link) {
			links = append(links, guard.Link)
		}
	}
	return links
}

// formerGuards returns those of the claimed links that need a guard besides the wanted ones.
func (v vacancy) formerGuards(claimed []model.LinkPattern, wanted []model.Guard) []model.LinkPattern {
	asked := linksOf(wanted)
	former := slices.DeleteFunc(slices.Clone(claimed), func(link model.LinkPattern) bool { return slices.Contains(asked, link) })
	needless := v.needlessGuards(former, wanted, false)
	return slices.DeleteFunc(former, func(link model.LinkPattern) bool { return slices.Contains(needless, link) })
}

// withFormerGuards returns the wanted guards and those, if some backend is in use to hold them.
func (v vacancy) withFormerGuards(want model.Rules, claimed []model.LinkPattern) []model.Guard {
	guards := slices.Clip(want.Guards)
	for _, backend := range []model.Backend{model.NFTables, model.IPTables} {
		if firewall.Uses(want, backend, model.IPv4) {
			for _, link := range v.formerGuards(claimed, want.Guards) {
				guards = append(guards, model.Guard{Backend: backend, Link: link})
			}
			break
		}
	}
	return guards
}
