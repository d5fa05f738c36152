package desired

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Facts are what a transaction has seen of the host, once, before it changes anything. With the
// zero value, the desired state says only what the ledger asks for.
type Facts struct {
	// Unrecorded tells which rules must stay although the ledger does not ask for them.
	Unrecorded model.Unrecorded
	// Unused is what we once made, and what no network or container needs any more.
	Unused model.Unused
	// FormerGuards are links that no network uses any more, but on which route_localnet is still on.
	FormerGuards []model.LinkPattern
	// Transit is the traffic between the host's own networks that must stay closed.
	Transit []model.Transit
	// Interrupted means that an earlier call may have changed the rules, and then died before the work
	// that has to follow, such as ending the connections that they forbid.
	Interrupted bool
}

// State is all that the core wants the host to have.
type State struct {
	Rules model.Rules
	Links model.Links
}

// Of returns the desired state.
//
// Its shared part depends on which networks and copies of networks there are, and not on how many
// attachments keep each copy or in which order they came. The fast path relies on that.
func Of(s Snapshot, facts Facts) State {
	needs := s.needs()
	state := State{
		Rules: model.Rules{
			Chains:     sharedChains(s),
			Subnets:    subnets(s),
			Joined:     needs.Joined,
			Transit:    facts.Transit,
			Unrecorded: facts.Unrecorded,
			Holders:    map[netip.Addr]string{},
		},
		Links: sharedLinks(s),
	}
	state.Rules.LoopbackGuards = append(guards(s), formerGuards(state.Rules, facts.FormerGuards)...)
	state.Links.Filtered = needs.Filtered
	state.Links.Watched = needs.Watched
	state.Links.Idle = len(s.In(model.Adding, model.Attached)) == 0
	state.Links.Unused = facts.Unused

	running := s.In(model.Attached)
	for _, rec := range s.Attachments {
		state.add(rec, running)
	}
	state.Rules.Exemptions = exemptions(running)
	return state
}

// Shared returns the state without what belongs to a single attachment and can change in place.
func (s State) Shared() State {
	links := s.Links
	links.Veths = nil
	links.Routes = nil
	links.Unused = model.Unused{}
	links.Idle = false
	return State{Rules: s.Rules.Shared(), Links: links}
}

func sharedChains(s Snapshot) (chains []model.SharedChains) {
	for _, n := range s.InForce() {
		chains = model.Union(chains, n.Chains...)
	}
	slices.SortFunc(chains, func(a, b model.SharedChains) int {
		return cmp.Or(
			cmp.Compare(a.Family, b.Family),
			cmp.Compare(a.Backend, b.Backend),
			cmp.Compare(a.AdminChain, b.AdminChain),
			cmp.Compare(a.MarkBit, b.MarkBit),
		)
	})
	return chains
}

// add adds what belongs to one attachment alone.
func (s *State) add(rec *model.Attachment, running []*model.Attachment) {
	s.Rules.Recorded = append(s.Rules.Recorded, rec.Addrs()...)
	switch rec.Phase {
	case model.Adding:
		s.Rules.Adding = append(s.Rules.Adding, rec.ContainerID)
	case model.Attached:
		s.addRunning(rec)
	case model.Dead:
		s.Rules.Removals = append(s.Rules.Removals, model.Removal{Owner: rec.Owner()})
	case model.Removing:
		s.addRemoval(rec, running)
	}
}

func (s *State) addRunning(rec *model.Attachment) {
	for _, addr := range rec.Addrs() {
		s.Rules.Holders[addr] = rec.ContainerID
	}
	s.Rules.PortSets = append(s.Rules.PortSets, rec.PortSets()...)
	// A repeated ADD may have taken all of its mappings away.
	if len(rec.Ports.Mappings) == 0 && rec.Ports.Backend != "" {
		s.Rules.Removals = append(s.Rules.Removals, model.Removal{Owner: rec.Owner()})
	}
	own := OwnLinks(rec)
	s.Links.Veths = append(s.Links.Veths, own.Veths...)
	s.Links.Routes = append(s.Links.Routes, own.Routes...)
}

// addRemoval asks that rec's rules and routes go. Routes and the stock plugin's forward rules
// name only an address, so they stay if the next owner of that address needs them too.
func (s *State) addRemoval(rec *model.Attachment, running []*model.Attachment) {
	stockRulesNeeded := func(addr netip.Addr) bool {
		return slices.ContainsFunc(running, func(next *model.Attachment) bool { return next.StockRules && next.Has(addr) })
	}
	s.Rules.Removals = append(s.Rules.Removals, model.Removal{
		Owner: rec.Owner(),
		Stock: rec.StockRules,
		Addrs: slices.DeleteFunc(rec.Addrs(), stockRulesNeeded),
	})

	routeNeeded := func(route model.Route) bool {
		return slices.ContainsFunc(running, func(next *model.Attachment) bool { return slices.Contains(routes(next), route) })
	}
	unused := slices.DeleteFunc(routes(rec), routeNeeded)
	s.Links.Unused.Routes = slices.Concat(s.Links.Unused.Routes, unused)
}

// exemptions returns those of all running containers, in an order that does not depend on
// which came last.
func exemptions(running []*model.Attachment) (all []model.Exemption) {
	for _, rec := range running {
		for _, listener := range rec.Ports.Spared {
			for _, target := range rec.Ports.Targets {
				if target.Addr().Is4() == listener.At.Addr().Is4() {
					all = model.Union(all, model.Exemption{Listener: listener, Backend: rec.Ports.Backend, Container: target.Addr()})
				}
			}
		}
	}
	slices.SortFunc(all, func(a, b model.Exemption) int {
		return cmp.Or(
			a.Container.Compare(b.Container),
			a.At.Compare(b.At),
			cmp.Compare(a.Protocol, b.Protocol),
			cmp.Compare(a.Backend, b.Backend),
		)
	})
	return all
}
