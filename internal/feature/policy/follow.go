package policy

import (
	"context"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// fileDrift is a policy file that has changed since it was read.
const fileDrift model.DriftKind = "policy"

// DriftKinds implements reconcile.DriftKinder.
func (Feature) DriftKinds() []model.DriftKind { return []model.DriftKind{fileDrift} }

// Follow implements reconcile.Follower. It reads the policy files that are due, and keeps each
// domain's list of networks, and of containers without a record, in line with the host.
func (Feature) Follow(ctx context.Context, h *reconcile.Host, c reconcile.Change) (desired.Part, error) {
	part := PartOf(c.After)
	part.Domains = slices.Clone(part.Domains)
	for i := range part.Domains {
		d := &part.Domains[i]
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
		d.Networks, err = followNetworks(ctx, h, c, *d)
		if err != nil {
			return part, err
		}
		if c.Depth >= reconcile.Whole {
			d.Index, _ = tables.Index(d.File, d.Text) // Writing the tables reports any error.
		}
	}
	part.edited = !reflect.DeepEqual(part.Domains, PartOf(c.Before).Domains)
	if part.edited && c.Depth == reconcile.Sample {
		return part, reconcile.ErrNoFastPath
	}
	return part, nil
}

// followNetworks returns those of a domain's networks that are still stored, each with the
// containers that run on it without a record.
func followNetworks(ctx context.Context, h *reconcile.Host, c reconcile.Change, d StoredDomain) (kept []Network, err error) {
	for _, n := range d.Networks {
		if c.After.Network(n.Name) == nil {
			continue
		}
		n.Unrecorded, err = followUnrecorded(ctx, h, c, d.File, n)
		if err != nil {
			return nil, err
		}
		kept = append(kept, n)
	}
	return kept, nil
}

// followUnrecorded returns the containers that run on a network without a record. It looks for more
// only when links come under the policy, and forgets those that have got a record or have gone.
func followUnrecorded(ctx context.Context, h *reconcile.Host, c reconcile.Change, file string, n Network) ([]spec.Member, error) {
	joins := PartOf(c.Before).DomainOf(n.Name) == nil
	if joins && c.Depth == reconcile.Sample {
		return nil, reconcile.ErrNoFastPath
	}
	wholeLedger := c.Depth >= reconcile.Whole
	// An edited network may bring other links under the policy.
	edited := wholeLedger && slices.ContainsFunc(c.ChangedNetworks(), func(changed model.Network) bool { return changed.Name == n.Name })

	members := slices.Clone(n.Unrecorded)
	if joins || edited {
		found, err := findUnrecorded(ctx, h, c, file, n.Name)
		if err != nil {
			return nil, err
		}
		members = slices.Concat(members, found)
	}
	return slices.DeleteFunc(members, func(m spec.Member) bool {
		return isRecorded(c.After, m) || (wholeLedger && isGone(m))
	}), nil
}
