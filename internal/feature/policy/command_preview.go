package policy

import (
	"cmp"
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// pathChange is what running jobs would lose and gain. `policy apply --dry-run` prints it.
type pathChange struct {
	Lost, Gained []spec.Path
	// Audited means that the policies are compared as written, though neither drops anything.
	Audited bool
	// Warnings are those of the policies that would be in force.
	Warnings []warning
}

// previewDraft prints what would change if a draft took the place of a realm's policy.
func (c commands) previewDraft(h *reconcile.Host, flags viewFlags) error {
	v, err := openView(h, flags)
	if err != nil {
		return err
	}
	change := pathChange{Warnings: warningsIn(v.Evaluator)}
	change.add(v.inForce, v.Evaluator, v.Realm)
	return c.printChange(change)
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
	change := pathChange{Warnings: warningsIn(realms...)}
	for _, m := range movesBetween(planned.Before, planned.After) {
		if err := change.addMove(planned.After, m); err != nil {
			return err
		}
	}
	return c.printChange(change)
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

func (c *pathChange) addMove(after desired.Snapshot, m move) error {
	old, err := policyOf(m.from)
	if err != nil {
		return err
	}
	next, err := policyOf(m.to)
	if err != nil {
		return err
	}
	whole := realmsWith(after, *cmp.Or(m.to, m.from))[0]
	moved := realmsWith(after, StoredRealm{Networks: m.networks})[0]
	c.add(old, next.In(whole, nil), moved)
	return nil
}

// add compares an old policy with that of a realm. It keeps only the paths that start or end at a
// container of concerned, which is some or all of that realm.
func (c *pathChange) add(old *spec.Policy, realm *spec.Evaluator, concerned spec.Realm) {
	next := realm.Policy
	jobs := realm.Jobs(old)
	isConcerned := map[string]bool{}
	for _, job := range next.In(concerned, nil).Jobs(old) {
		isConcerned[spec.Endpoint{Kind: spec.Container, Job: job}.String()] = true
	}

	// A policy in audit mode allows everything. But if neither drops anything, the operator wants to
	// know what would be counted.
	oldDropsNothing := old.Audit || (len(old.Rules) == 0 && !old.IsolateNamespaces)
	switch {
	case next.Audit && oldDropsNothing:
		c.Audited = true
	case next.Audit:
		next = &spec.Policy{}
	case old.Audit:
		old = &spec.Policy{}
	}

	unconcerned := func(p spec.Path) bool { return !isConcerned[p.From] && !isConcerned[p.To] }
	lost := old.Gains(next, jobs, realm.Families)
	gained := next.Gains(old, jobs, realm.Families)
	c.Lost = append(c.Lost, slices.DeleteFunc(lost, unconcerned)...)
	c.Gained = append(c.Gained, slices.DeleteFunc(gained, unconcerned)...)
}

func (c commands) printChange(change pathChange) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Lost     []spec.Path `json:"lost"`
			Gained   []spec.Path `json:"gained"`
			Audited  bool        `json:"audit"`
			Warnings []warning   `json:"warnings"`
		}{command.ListOf(change.Lost), command.ListOf(change.Gained), change.Audited, change.Warnings})
	}
	c.warn(change.Warnings)
	table := command.NewTable("CHANGE", "FROM", "TO", "PORTS")
	for _, p := range change.Lost {
		table.AddColoured(command.Red, "loses", p.From, p.To, p.Ports.String())
	}
	for _, p := range change.Gained {
		table.AddColoured(command.Green, "gains", p.From, p.To, p.Ports.String())
	}
	if table.Len() == 0 {
		return c.Println("No running job would lose or gain anything.")
	}
	if change.Audited {
		c.Notef("the policy is in audit mode, so this is what would be counted; nothing is dropped")
	}
	return c.PrintTable(table)
}
