package policy

import (
	"context"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
)

// FileDrift is a policy file that has changed since it was read.
const FileDrift model.DriftKind = "policy"

// DriftKinds implements reconcile.DriftKinder.
func (Feature) DriftKinds() []model.DriftKind { return []model.DriftKind{FileDrift} }

// Follow implements reconcile.Follower. It reads the policy files that are due, and keeps each
// domain's list of networks, and of containers without a record, in line with the host.
func (Feature) Follow(ctx context.Context, h *reconcile.Host, c reconcile.Change) (desired.Part, error) {
	before, part := PartOf(c.Before), PartOf(c.After)
	part.Domains = slices.Clone(part.Domains)
	for i := range part.Domains {
		d := &part.Domains[i]
		text, err := newText(h, c, *d)
		if err != nil {
			return part, err
		}
		if text != d.Text && d.Text != "" {
			part.changedFiles = append(part.changedFiles, changedFile(d.File))
		}
		if !c.LooksOnly {
			d.Text = text
		}
		if d.Networks, err = followNetworks(ctx, h, c, *d); err != nil {
			return part, err
		}
		if c.Depth >= reconcile.Whole {
			d.Index, _ = tables.Index(d.File, d.Text) // writing the tables reports any error
		}
	}
	part.edited = !reflect.DeepEqual(part.Domains, before.Domains)
	if part.edited && c.Depth == reconcile.Sample {
		return part, reconcile.ErrSampleTooSmall
	}
	return part, nil
}

func changedFile(file string) model.Drift {
	return model.Drift{Kind: FileDrift, What: file + " has changed since it was last applied"}
}

// newText returns the text that is to be in force in a domain. A faulty file leaves the last good
// one in force, and is an error only if there is none.
func newText(h *reconcile.Host, c reconcile.Change, d Stored) (string, error) {
	if !isDue(c, d) {
		return d.Text, nil
	}
	text, err := readIfChanged(d)
	switch {
	case err == nil:
		return text, nil
	case d.Text == "":
		return "", cnierr.Config.Errorf("policyFile: %w; nothing is attached until `%s policy check` passes the file", err, config.PluginName)
	case !c.LooksOnly:
		h.Tolerate("the last good policy stays in force", err)
	}
	return d.Text, nil
}

// isDue reports whether a transaction reads a domain's file: a thorough one does, one that names the
// file, and the start of an ADD on one of its networks.
func isDue(c reconcile.Change, d Stored) bool {
	if len(d.Networks) == 0 {
		return false
	}
	rec := reconcile.RecordPut(c.Edits)
	adding := rec != nil && rec.Phase == model.Adding && d.Network(rec.Network.Name) != nil
	chosen := slices.ContainsFunc(reconcile.EditsOf[Choice](c.Edits), func(choice Choice) bool { return choice.File == d.File })
	return c.Depth == reconcile.Thorough || adding || chosen
}

// readIfChanged returns the text of a domain's file if that is a valid policy. It does not parse
// the text that is in force already.
func readIfChanged(d Stored) (string, error) {
	data, err := files.ReadRegular(d.File, spec.MaxSize)
	if err != nil {
		return "", err
	}
	text := string(data)
	if text != d.Text || text == "" {
		_, err = tables.Parse(d.File, text)
	}
	return text, err
}

// ReadFile returns the text of a policy file, and what it says.
func ReadFile(file string) (text string, p *spec.Policy, err error) {
	data, err := files.ReadRegular(file, spec.MaxSize)
	if err != nil {
		return "", nil, err
	}
	p, err = tables.Parse(file, string(data))
	return string(data), p, err
}

// FileChanged reports whether a policy file has a valid text that is not in force.
func FileChanged(store ledger.Store) bool {
	part, _ := FilesIn(store).Read() // a transaction could not read them either
	return slices.ContainsFunc(part.Domains, func(d Stored) bool {
		text, err := readIfChanged(d)
		return len(d.Networks) > 0 && err == nil && text != d.Text
	})
}

// followNetworks returns those of a domain's networks that are still stored, each with the
// containers that run on it without a record.
func followNetworks(ctx context.Context, h *reconcile.Host, c reconcile.Change, d Stored) (kept []Network, err error) {
	for _, n := range d.Networks {
		if c.After.Network(n.Name) == nil {
			continue
		}
		joins := PartOf(c.Before).DomainOf(n.Name) == nil
		// An edited network may bring other links under the policy.
		edited := c.Depth >= reconcile.Whole && slices.ContainsFunc(c.ChangedNetworks(), func(changed model.Network) bool {
			return changed.Name == n.Name
		})
		if joins && c.Depth == reconcile.Sample {
			return nil, reconcile.ErrSampleTooSmall
		}
		if joins || edited {
			found, err := findUnrecorded(ctx, h, c, d.File, n.Name)
			if err != nil {
				return nil, err
			}
			n.Unrecorded = slices.Concat(n.Unrecorded, found)
		}
		n.Unrecorded = slices.DeleteFunc(slices.Clone(n.Unrecorded), func(m spec.Member) bool {
			return isRecorded(c.After, m) || (c.Depth >= reconcile.Whole && isGone(m))
		})
		kept = append(kept, n)
	}
	return kept, nil
}
