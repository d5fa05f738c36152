package reconcile

import (
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// The ledger notes which links, addresses and sysctls we own, because nothing in the kernel says
// so. Whatever is on that list and is no longer asked for is undone.

// observeOwned adds to the facts what is unused and which former guards must stay, and returns the
// list as it should be stored now.
func (c *comparison) observeOwned(before desired.Snapshot, asked desired.State, host hostView) *model.Owned {
	old := ownedIn(before, c.Snapshot.Notes.Owned)
	disowned := host.disownedBridges()
	old.Bridges = slices.DeleteFunc(slices.Clone(old.Bridges), func(b model.Bridge) bool { return slices.Contains(disowned, b.Name) })

	owned, unused, err := hostnet.UpdateOwned(old, asked.Links, host)
	if err != nil {
		c.Tolerate("cannot look for unused links", err)
		owned, unused = old, model.Unused{}
	}
	c.facts.Unused = unused

	owned.Guarded = guardedLinks(asked.Rules.LoopbackGuards)
	leaving := slices.Concat(disowned, unused.Links, unused.Localnet)
	for _, link := range old.Guarded {
		if slices.Contains(owned.Guarded, link) || !needsGuard(link, asked.Rules.LoopbackGuards, disowned) {
			continue
		}
		// It stays on the list until route_localnet is seen to be off, in case this call dies first.
		owned.Guarded = append(owned.Guarded, link)
		if needsGuard(link, asked.Rules.LoopbackGuards, leaving) {
			c.facts.FormerGuards = append(c.facts.FormerGuards, link)
		}
	}
	return &owned
}

// ownedIn returns the stored list. If that is nil, as after release 1.0.0, we own what s asks for.
func ownedIn(s desired.Snapshot, stored *model.Owned) model.Owned {
	if stored != nil {
		return *stored
	}
	state := desired.Of(s, desired.Facts{})
	owned := model.Owned{Bridges: state.Links.Bridges, Guarded: guardedLinks(state.Rules.LoopbackGuards)}
	for _, link := range state.Links.HostLinks {
		owned.HostLinks = append(owned.HostLinks, link.Name)
	}
	return owned
}

func guardedLinks(guards []model.LoopbackGuard) (links []model.LinkPattern) {
	for _, guard := range guards {
		links = model.Union(links, guard.Link)
	}
	return links
}

// needsGuard reports whether a guard of 127.0.0.0/8 that no network asks for must stay. A stock
// plugin turns route_localnet on and never off, so a link may need its guard long after its last
// container. Links that the guards in others cover do not count, nor do those named in ignored.
func needsGuard(pattern model.LinkPattern, others []model.LoopbackGuard, ignored []string) bool {
	exposed, err := exposedLinks(pattern, others, ignored)
	return len(exposed) > 0 || err != nil
}

func exposedLinks(pattern model.LinkPattern, others []model.LoopbackGuard, ignored []string) ([]string, error) {
	return hostnet.WithLocalnet(func(name string) bool {
		covered := slices.ContainsFunc(others, func(g model.LoopbackGuard) bool { return g.Link.Matches(name) })
		return pattern.Matches(name) && !covered && !slices.Contains(ignored, name)
	})
}

// BridgeAwaitsRemoval reports whether a bridge of rec's is waiting for its last container to go.
func (h *Host) BridgeAwaitsRemoval(rec *model.Attachment) bool {
	owned := h.Store.Owned()
	if owned == nil {
		return false
	}
	return slices.ContainsFunc(owned.Occupied, func(name string) bool {
		return slices.Contains(rec.Network.Guarded, model.LinkPattern(name)) ||
			slices.ContainsFunc(rec.Network.Links.Bridges, func(b model.Bridge) bool { return b.Name == name })
	})
}
