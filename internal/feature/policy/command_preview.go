package policy

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// previewDraft prints what would change if a draft took the place of a realm's policy.
func (c commands) previewDraft(ctx context.Context, h *reconcile.Host, flags inspect.ViewFlags) error {
	v, err := openView(ctx, h, flags)
	if err != nil {
		return err
	}
	seen, err := ownFlows(ctx, h)
	if err != nil {
		return err
	}
	v.Seen = seen
	if flags.Network != "" {
		realm := storedPart(h.Store).RealmOf(flags.Network)
		v.Seen = seen.Where(func(f traffic.Flow) bool { return realm != nil && realm.hasFlow(f) })
	}
	return c.inspector().PrintChange(v.Change())
}

// preview prints what applyAll would change.
func (c commands) preview(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) error {
	in, err := soundIntent(ctx, h, configured)
	if err != nil {
		return err
	}
	planned, err := h.Preview(ctx, editsOf(in.choices)...)
	if err != nil {
		return err
	}
	realms, err := evaluatorsOf(realmsIn(planned.After))
	if err != nil {
		return err
	}
	moves := movesBetween(planned.Before, planned.After)
	switch {
	case len(planned.After.Networks) == 0:
		return errNoNetwork
	case len(moves) == 0:
		return errors.New(`no network that has had a container here names a "policyFile", so there is no policy to compare; try one with --file`)
	}
	seen, err := ownFlows(ctx, h)
	if err != nil {
		return err
	}
	change := inspect.Change{Warnings: inspect.WarningsIn(realms...)}
	for _, m := range moves {
		if err := addMove(&change, planned.After, m, seen); err != nil {
			return err
		}
	}
	return c.inspector().PrintChange(change)
}

// move is some networks that go from one realm to another. The two may have the same file, with an
// older and a newer text. One of them is nil if the networks are under no policy then.
type move struct {
	from, to *StoredRealm
	networks []Network
}

// movesBetween groups the networks by their realms before and after a change.
func movesBetween(before, after desired.Snapshot) (moves []move) {
	for _, n := range after.Networks {
		from := PartOf(before).RealmOf(n.Name)
		to := PartOf(after).RealmOf(n.Name)
		if from == nil && to == nil {
			continue
		}
		at := slices.IndexFunc(moves, func(m move) bool { return m.from == from && m.to == to })
		if at < 0 {
			at = len(moves)
			moves = append(moves, move{from: from, to: to})
		}
		moves[at].networks = append(moves[at].networks, Network{Name: n.Name})
	}
	return moves
}

// policyOf returns a realm's policy. With no realm, that is one that allows everything.
func policyOf(d *StoredRealm) (*spec.Policy, error) {
	if d == nil {
		return &spec.Policy{}, nil
	}
	return spec.Parse(d.Text)
}

func addMove(c *inspect.Change, after desired.Snapshot, m move, seen traffic.Record) error {
	old, err := policyOf(m.from)
	if err != nil {
		return err
	}
	next, err := policyOf(m.to)
	if err != nil {
		return err
	}
	whole := realmsWith(after, *cmp.Or(m.to, m.from))[0]
	moved := StoredRealm{Networks: m.networks}
	c.Add(old, next.In(whole, nil), realmsWith(after, moved)[0], seen.Where(moved.hasFlow))
	return nil
}
