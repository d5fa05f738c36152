package desired

import (
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Change is the part of the desired state that belongs to one attachment, before
// and after its record is replaced.
type Change struct {
	Before, After []model.PortSet
	// ScopesBefore and ScopesAfter have no other attachment among their members.
	ScopesBefore, ScopesAfter []model.Domain
	// Links holds its veths and routes, and the routes that it leaves.
	Links model.Links
}

// ChangeOf returns what it takes to put rec into the ledger, if that leaves the
// shared state as it is.
//
// The snapshot need not be whole. It must hold the stored networks and host-side
// links, rec's earlier record, and one other attachment for each copy of a network.
// The caller must know that no other container has rec's addresses or ports.
func ChangeOf(s Snapshot, rec *model.Attachment) (change Change, sharedUnchanged bool) {
	key := rec.Key()
	others := func(other *model.Attachment) bool { return other.Key() != key }
	next := s.With(rec)
	before, after := Of(s.WithoutAttachments(others)), Of(next.WithoutAttachments(others))
	change = Change{
		Before: before.Rules.PortSets, After: after.Rules.PortSets, ScopesBefore: before.Rules.Policies, ScopesAfter: after.Rules.Policies,
		Links: model.Links{Veths: after.Links.Veths, Routes: after.Links.Routes, Unused: after.Links.Unused},
	}
	return change, s.Network(rec.Network.Name) != nil && reflect.DeepEqual(Of(s).Shared(), Of(next).Shared())
}

// Shared returns the state without what belongs to a single attachment and can
// change in place. Rules are never part of that, since their order matters.
func (s State) Shared() State {
	s.Links.Veths, s.Links.Routes, s.Links.Unused = nil, nil, model.Unused{}
	scopes := slices.Clone(s.Rules.Policies)
	for i := range scopes {
		scopes[i].Members = nil
	}
	rules := model.Rules{Policies: scopes, Chains: s.Rules.Chains, Subnets: s.Rules.Subnets, Guards: s.Rules.Guards, Exemptions: s.Rules.Exemptions}
	rules.Joined = s.Rules.Joined
	return State{rules, s.Links}
}
