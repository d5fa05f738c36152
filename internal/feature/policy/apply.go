package policy

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/plan"
)

// prepareUnused stores a network that no call has stored, and puts it under its policy, together with
// the other choices. It cannot wait for its first ADD, since the runtime's conflist may lack the key.
func prepareUnused(ctx context.Context, h *reconcile.Host, p *plan.Plan, others []fileChoice) error {
	edits := append(editsOf(others), operatorsChoice(p.Config))
	_, _, err := heal.Init(ctx, h, p.Network, edits...)
	return err
}

// applyWhatCan brings as much of an intent into force as it can, and returns the faults of the rest.
// On a host that has no policy and is to have none, it starts no transaction.
func applyWhatCan(ctx context.Context, h *reconcile.Host, in intent) []networkFault {
	inForce := storedPart(h.Store)
	choices := slices.DeleteFunc(slices.Clone(in.choices), func(c fileChoice) bool {
		return c.File == "" && inForce.RealmOf(c.Network) == nil
	})
	faults := slices.Concat(in.faults, applyChoices(ctx, h, choices))
	for _, p := range in.unused {
		if err := prepareUnused(ctx, h, p, nil); err != nil {
			faults = append(faults, networkFault{p.Config.Name, err})
		}
	}
	return faults
}

// applyChoices makes the choices in one transaction, since a realm that took its networks in one by
// one would cut the connections between them. If that is refused, it leaves out those that are to blame.
func applyChoices(ctx context.Context, h *reconcile.Host, choices []fileChoice) (faults []networkFault) {
	if len(choices) == 0 {
		return nil
	}
	out, err := h.Update(ctx, editsOf(choices)...)
	if err == nil {
		return failuresIn(out, choices)
	}
	var sound []fileChoice
	for _, group := range inseparable(h, choices) {
		if _, refusal := h.Preview(ctx, editsOf(group)...); refusal != nil {
			faults = append(faults, blame(group, refusal)...)
			continue
		}
		sound = append(sound, group...)
	}
	if len(faults) == 0 {
		return blame(choices, err)
	}
	return append(faults, applyChoices(ctx, h, sound)...)
}

// inseparable groups the choices of the networks that share a bridge or a subnet. Those must name
// one file, so they can only change it together.
func inseparable(h *reconcile.Host, choices []fileChoice) (groups [][]fileChoice) {
	for _, choice := range choices {
		own := h.Store.Network(choice.Network)
		isNeighbour := func(c fileChoice) bool {
			other := h.Store.Network(c.Network)
			return own != nil && other != nil && share(*own, *other)
		}
		joined := []fileChoice{choice}
		var apart [][]fileChoice
		for _, group := range groups {
			if slices.ContainsFunc(group, isNeighbour) {
				joined = append(joined, group...)
			} else {
				apart = append(apart, group)
			}
		}
		groups = slices.Concat(apart, [][]fileChoice{joined})
	}
	return groups
}

// failuresIn returns what a transaction has failed to do for the networks of the choices.
func failuresIn(out *reconcile.Outcome, choices []fileChoice) (faults []networkFault) {
	for _, choice := range choices {
		n := out.Snapshot.Network(choice.Network)
		if n == nil {
			continue
		}
		if err := out.ErrFor(*n); err != nil {
			faults = append(faults, networkFault{n.Name, err})
		}
	}
	return faults
}

func blame(choices []fileChoice, err error) (faults []networkFault) {
	for _, choice := range choices {
		faults = append(faults, networkFault{choice.Network, err})
	}
	return faults
}
