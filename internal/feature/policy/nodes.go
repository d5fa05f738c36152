package policy

import (
	"context"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// On a network that goes on to other nodes, the tables refuse a container that they do not know. This
// file has the two moments at which the policy therefore waits until the nodes know each other's.

// messenger is the feature that talks to the other nodes.
type messenger interface {
	// Introduce returns once the other nodes can know a new container, and this one knows theirs.
	Introduce(ctx context.Context, store ledger.Store, rec *model.Attachment) (done func(), err error)
	// LearnPeers returns once this node knows the containers of all others that answer.
	LearnPeers(ctx context.Context, network string) error
}

// Admit implements reconcile.Admitter. In audit mode a container works whether or not it is known.
func (Feature) Admit(ctx context.Context, h *reconcile.Host, rec *model.Attachment) (done func(), err error) {
	nothing := func() {}
	if rec.Network.Spans == nil {
		return nothing, nil
	}
	d := storedPart(h.Store).RealmOf(rec.Network.Name)
	enforced := d != nil && !tables.Audits(spec.Realm{File: d.File, Text: d.Text, Index: d.Index})
	messengers := reconcile.Implementing[messenger](h.Features)
	if !enforced || len(messengers) == 0 {
		return nothing, nil
	}
	return messengers[0].Introduce(ctx, h.Store, rec)
}

// Prepare implements reconcile.Preparer. Before a network comes under a policy, it has the other
// nodes' containers fetched, so that their allowed connections are not cut. If that fails, the policy
// comes into force all the same.
func (Feature) Prepare(ctx context.Context, h *reconcile.Host, edits []reconcile.Edit) {
	for _, choice := range reconcile.EditsOf[fileChoice](edits) {
		if !bringsPolicyToSpan(h, choice) {
			continue
		}
		for _, m := range reconcile.Implementing[messenger](h.Features) {
			h.Tolerate("the containers of other nodes may be unknown, and so refused", m.LearnPeers(ctx, choice.Network))
		}
	}
}

// bringsPolicyToSpan reports whether a choice is the first for a stored network that goes on to other nodes.
func bringsPolicyToSpan(h *reconcile.Host, choice fileChoice) bool {
	if choice.File == "" {
		return false
	}
	part := storedPart(h.Store)
	if part.RealmOf(choice.Network) != nil {
		return false
	}
	n := h.Store.Network(choice.Network)
	if n == nil || n.Spans == nil {
		return false
	}
	after := choice.Apply(desired.Snapshot{Networks: []model.Network{*n}}.WithPart(part), model.NoUnrecorded{})
	return PartOf(after).RealmOf(choice.Network) != nil
}
