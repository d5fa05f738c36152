package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// InputError is a fault in what the operator wrote or asked.
type InputError struct{ error }

func inputf(format string, args ...any) error { return InputError{fmt.Errorf(format, args...)} }

// Choices returns the policy file that the configuration on disk gives each stored network.
// A network whose configuration is not there, or is faulty, keeps the one that it has.
func Choices(h *reconcile.Host, configured conflist.Configuration) (choices []Choice, err error) {
	networks, err := h.Store.Networks()
	inForce, domainsErr := FilesIn(h.Store).Read()
	for _, n := range networks {
		choice := Choice{Network: n.Name}
		if d := inForce.DomainOf(n.Name); d != nil {
			choice.File = d.File
		}
		if cfg := configOf(configured.Files, n.Name); cfg != nil {
			choice.File = FileOf(cfg)
		} else if settings := configured.SettingsOf(n); settings != nil && settings.Err == nil {
			choice.File = FileOf(settings.Keys)
		}
		choices = append(choices, choice)
	}
	return choices, errors.Join(err, domainsErr)
}

func editsOf(choices []Choice) (edits []reconcile.Edit) {
	for _, choice := range choices {
		edits = append(edits, choice)
	}
	return edits
}

func configOf(files []*conflist.File, network string) *config.Network {
	if i := slices.IndexFunc(files, func(f *conflist.File) bool { return f.InForce() && f.Name == network }); i >= 0 {
		return files[i].Network
	}
	return nil
}

// checkedChoices is Choices for a caller that must not go on past a faulty file.
func checkedChoices(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) ([]Choice, error) {
	choices, err := Choices(h, configured)
	if err != nil {
		return nil, err
	}
	for _, choice := range choices {
		for _, f := range configured.Files {
			if f.Name == choice.Network && f.Own() >= 0 && f.Network == nil && len(f.Faults) > 0 {
				return nil, InputError{f.Explain(f.Faults[0])}
			}
		}
		if settings := configured.SettingsOf(*h.Store.Network(choice.Network)); settings != nil {
			err = settings.Err
		}
		if cfg := configOf(configured.Files, choice.Network); cfg != nil && choice.File != "" {
			err = h.Plan(ctx, cfg, config.Call{}).Fault
		}
		if err == nil && choice.File != "" {
			_, _, err = ReadFile(choice.File)
		}
		if err != nil {
			return nil, inputf("network %s: %w; nothing was changed", choice.Network, err)
		}
	}
	return choices, nil
}

// unusedNetworks returns those that name a policy file, and that no call has stored yet.
func unusedNetworks(ctx context.Context, h *reconcile.Host, files []*conflist.File) (plans []*plan.Plan, err error) {
	for _, f := range files {
		if !f.InForce() || f.Network == nil || FileOf(f.Network) == "" || h.Store.Network(f.Name) != nil {
			continue
		}
		p := h.Plan(ctx, f.Network, config.Call{})
		_, _, err := ReadFile(FileOf(f.Network))
		if err := cmp.Or(p.Fault, err); err != nil {
			return nil, inputf("network %s: %w; nothing was changed", f.Name, err)
		}
		plans = append(plans, p)
	}
	return plans, nil
}

// Applied is a policy in force.
type Applied struct {
	File       string   `json:"file"`
	Mode       string   `json:"mode"`
	Rules      int      `json:"rules"`
	Networks   []string `json:"networks"`
	Containers int      `json:"containers"`
}

// Apply brings every policy file into force, in one transaction. If one is faulty it
// changes nothing.
func Apply(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) (applied []Applied, err error) {
	choices, err := checkedChoices(ctx, h, configured)
	if err != nil {
		return nil, err
	}
	unused, err := unusedNetworks(ctx, h, configured.Files)
	if err != nil || len(choices)+len(unused) == 0 {
		return nil, err
	}
	// The runtime may still have a conflist without the key, so these cannot wait for an ADD.
	for _, p := range unused {
		choice := Choice{Network: p.Config.Name, File: FileOf(p.Config)}
		choices = append(choices, choice)
		if _, _, err := heal.Init(ctx, h, p.Network, editsOf(choices)...); err != nil {
			return nil, fmt.Errorf("network %s: %w", choice.Network, err)
		}
	}
	out, err := h.Update(ctx, editsOf(choices)...)
	if err != nil {
		return nil, err
	}
	domains, err := Evaluators(Domains(out.Snapshot))
	for _, d := range domains {
		one := Applied{File: d.File, Mode: d.Mode(), Rules: len(d.Rules), Containers: len(d.Members)}
		for _, n := range out.Snapshot.Networks {
			if in := PartOf(out.Snapshot).DomainOf(n.Name); in != nil && in.File == d.File {
				one.Networks, err = append(one.Networks, n.Name), cmp.Or(err, out.ErrFor(n))
			}
		}
		applied = append(applied, one)
	}
	return applied, err
}

// Change is what running jobs would lose and gain.
type Change struct {
	Lost, Gained []spec.Path
	// Audited means that the paths are compared as written, though nothing is dropped
	// before or after.
	Audited bool
}

// Preview returns what Apply would change.
func Preview(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) (change Change, err error) {
	choices, err := checkedChoices(ctx, h, configured)
	if err != nil {
		return change, err
	}
	planned, err := h.Preview(ctx, editsOf(choices)...)
	if err != nil {
		return change, err
	}
	before, after := planned.Before, planned.After
	// A network's containers move from one domain, or none, to another.
	type move struct{ from, to *Stored }
	var moves []move
	networks := map[move][]Network{}
	for _, n := range after.Networks {
		m := move{PartOf(before).DomainOf(n.Name), PartOf(after).DomainOf(n.Name)}
		if networks[m] == nil && m != (move{}) {
			moves = append(moves, m)
		}
		networks[m] = append(networks[m], Network{Name: n.Name})
	}
	for _, m := range moves {
		policies := [2]*spec.Policy{{}, {}}
		for i, d := range []*Stored{m.from, m.to} {
			if d == nil {
				continue
			}
			if policies[i], err = spec.Parse(d.Text); err != nil {
				return change, err
			}
		}
		domains := DomainsIf(after, *cmp.Or(m.to, m.from), Stored{Networks: networks[m]})
		change.add(policies[0], policies[1].In(domains[0], nil), domains[1])
	}
	return change, nil
}

// PreviewDraft returns what would change if a draft took the place of a domain's policy.
func PreviewDraft(v View) (change Change) {
	change.add(v.inForce, v.Evaluator, v.Domain)
	return change
}

// add adds the paths that start or end at a container of part.
func (c *Change) add(old *spec.Policy, d *spec.Evaluator, part spec.Domain) {
	next, jobs := d.Policy, d.Jobs(old)
	concerned := map[string]bool{}
	for _, job := range next.In(part, nil).Jobs(old) {
		concerned[spec.Endpoint{Kind: spec.Container, Job: job}.String()] = true
	}
	switch {
	case old.Audit && !next.Audit:
		old = &spec.Policy{}
	case next.Audit && (old.Audit || (len(old.Rules) == 0 && !old.IsolateNamespaces)):
		c.Audited = true
	case next.Audit:
		next = &spec.Policy{}
	}
	others := func(p spec.Path) bool { return !concerned[p.From] && !concerned[p.To] }
	c.Lost = append(c.Lost, slices.DeleteFunc(old.Gains(next, jobs, d.Families), others)...)
	c.Gained = append(c.Gained, slices.DeleteFunc(next.Gains(old, jobs, d.Families), others)...)
}
