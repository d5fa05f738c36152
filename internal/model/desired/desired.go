// Package desired derives the state that the host should have from the ledger's
// contents. It does no I/O.
package desired

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// State is all that the host should have.
type State struct {
	Rules model.Rules
	Links model.Links
}

// Of returns the desired state.
//
// Its shared part depends on which networks and copies of networks there are, and
// not on how many attachments keep each copy or in which order they came. The fast
// path relies on that.
func Of(s Snapshot) State {
	state := State{Rules: model.Rules{Subnets: subnets(s), Guards: guards(s), Holders: map[netip.Addr]string{}}, Links: sharedLinks(s)}
	for _, n := range s.InForce() {
		state.Rules.Chains = union(state.Rules.Chains, n.Chains...)
	}
	slices.SortFunc(state.Rules.Chains, func(a, b model.SharedChains) int {
		return cmp.Or(cmp.Compare(a.Family, b.Family), cmp.Compare(a.Backend, b.Backend),
			cmp.Compare(a.AdminChain, b.AdminChain), cmp.Compare(a.MarkBit, b.MarkBit))
	})
	state.Rules.Policies, state.Rules.Meshes, state.Links.Carriers = s.Scopes(), meshes(s), carriers(s)
	for _, scope := range state.Rules.Policies {
		state.Links.Filtered = append(state.Links.Filtered, scope.Bridges...)
		state.Rules.Joined = append(state.Rules.Joined, scope.Subnets)
	}
	running := s.In(model.Attached)
	for _, rec := range s.Attachments {
		state.add(rec, running)
	}
	state.Rules.Exemptions = exemptions(running)
	return state
}

// add adds what belongs to one attachment alone.
func (s *State) add(rec *model.Attachment, running []*model.Attachment) {
	rules, addrs := &s.Rules, rec.Addrs()
	rules.Recorded = append(rules.Recorded, addrs...)
	switch rec.Phase {
	case model.Adding:
		rules.Adding = append(rules.Adding, rec.ContainerID)
	case model.Attached:
		for _, addr := range addrs {
			rules.Holders[addr] = rec.ContainerID
		}
		rules.PortSets = append(rules.PortSets, rec.PortSets()...)
		if len(rec.Ports.Mappings) == 0 && rec.Ports.Backend != "" {
			rules.Removals = append(rules.Removals, model.Removal{Owner: rec.Owner()})
		}
		s.Links.Veths = append(s.Links.Veths, veths(rec)...)
		s.Links.Routes = append(s.Links.Routes, routes(rec)...)
	case model.Dead:
		rules.Removals = append(rules.Removals, model.Removal{Owner: rec.Owner()})
	case model.Removing:
		// Routes and stock's forward rules name only an address, which may have a
		// new owner that needs them.
		rules.Removals = append(rules.Removals, model.Removal{
			Owner: rec.Owner(), Stock: rec.StockRules,
			Addrs: slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
				return slices.ContainsFunc(running, func(heir *model.Attachment) bool { return heir.StockRules && heir.Has(addr) })
			}),
		})
		s.Links.Unused.Routes = append(s.Links.Unused.Routes, slices.DeleteFunc(routes(rec), func(route model.Route) bool {
			return slices.ContainsFunc(running, func(heir *model.Attachment) bool { return slices.Contains(routes(heir), route) })
		})...)
	}
}

// exemptions returns those of all running containers, in an order that does not depend on
// which came last.
func exemptions(running []*model.Attachment) (all []model.Exemption) {
	for _, rec := range running {
		for _, listener := range rec.Ports.Spared {
			for _, target := range rec.Ports.Targets {
				if target.Addr().Is4() == listener.At.Addr().Is4() {
					all = union(all, model.Exemption{Listener: listener, Backend: rec.Ports.Backend, Container: target.Addr()})
				}
			}
		}
	}
	slices.SortFunc(all, func(a, b model.Exemption) int {
		return cmp.Or(a.Container.Compare(b.Container), a.At.Compare(b.At), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Backend, b.Backend))
	})
	return all
}

// union appends the values that list lacks.
func union[T comparable](list []T, more ...T) []T {
	for _, value := range more {
		if !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list
}
