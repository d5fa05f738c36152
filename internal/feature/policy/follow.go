package policy

import (
	"context"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// fileDrift is a policy file that has changed since it was read.
const fileDrift model.DriftKind = "policy"

// DriftKinds implements reconcile.DriftKinder.
func (Feature) DriftKinds() []model.DriftKind { return []model.DriftKind{fileDrift} }

// Follow implements reconcile.Follower. It brings back the realms that the ledger has lost, reads the
// policy files that are due, and keeps each realm's networks and outsiders in line with the host.
func (Feature) Follow(ctx context.Context, h *reconcile.Host, c reconcile.Change) (_ desired.Part, err error) {
	part := PartOf(c.After)
	chosen := !reflect.DeepEqual(part.Realms, PartOf(c.Before).Realms)
	if c.Depth == reconcile.Sample {
		damaged := slices.ContainsFunc(part.Realms, func(d StoredRealm) bool { return d.fromSpare })
		if chosen || damaged {
			return part, reconcile.ErrNoFastPath
		}
	} else {
		part, err = withLostRealms(ctx, h, c)
		if err != nil {
			return part, err
		}
		c.After = c.After.WithPart(part)
	}
	if err := checkKeepsIdentity(c, part.labelling); err != nil {
		return part, err
	}

	// What has only been brought back is no edit, and must not be taken back if the kernel refuses it.
	unedited := part.Realms
	part.Realms = slices.Clone(part.Realms)
	for i := range part.Realms {
		d := &part.Realms[i]
		text, err := newText(h, c, *d)
		if err != nil {
			return part, err
		}
		if text != d.Text && d.Text != "" {
			drift := model.Drift{Kind: fileDrift, What: d.File + " has changed since it was last applied"}
			part.changedFiles = append(part.changedFiles, drift)
		}
		if !c.LooksOnly { // A look compares the host with the text in force, and not with that on disk.
			d.Text = text
		}
		d.Networks = remainingNetworks(c, *d)
		part.labelling, err = withNewOutsiders(ctx, h, c, *d, part.labelling)
		if err != nil {
			return part, err
		}
		if c.Depth >= reconcile.Whole {
			d.Index, _ = tables.Index(d.File, d.Text) // Writing the tables reports any error.
		}
	}
	part.edited = chosen || !slices.EqualFunc(part.Realms, unedited, sameInForce)
	if part.edited && c.Depth == reconcile.Sample {
		return part, reconcile.ErrNoFastPath
	}
	return part, nil
}

// sameInForce reports whether two states of a realm have the same text and networks.
func sameInForce(a, b StoredRealm) bool {
	return a.Text == b.Text && len(a.Networks) == len(b.Networks) && len(a.networksNotIn(b)) == 0
}

// remainingNetworks returns those of a realm's networks that are still stored, or on which containers
// still run that have not been left to other plugins.
func remainingNetworks(c reconcile.Change, d StoredRealm) (kept []Network) {
	for _, n := range d.Networks {
		disowned := slices.ContainsFunc(c.After.Disowned, func(left model.Network) bool { return left.Name == n.Name })
		inUse := PartOf(c.After).labelling.names(n.Name) && !disowned
		if c.After.Network(n.Name) == nil && !inUse {
			continue
		}
		if c.Depth >= reconcile.Whole {
			n.Unrecorded = nil // Load has made labels of them.
		}
		kept = append(kept, n)
	}
	return kept
}
