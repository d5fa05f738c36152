package inspect

import (
	"encoding/json"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
)

// Change is what running jobs would lose and gain. `policy apply --dry-run` prints it.
type Change struct {
	Lost, Gained []spec.Path
	// Counted is what only the rules whose own mode is "audit" would close.
	Counted []spec.Path
	// Broken are the flows that were seen, and would be denied. Overflowed is as in their traffic.Record.
	Broken     []traffic.Flow
	Overflowed time.Time
	// Audited means that the policies are compared as written, though neither drops anything.
	Audited bool
	// Warnings are those of the policies that would be in force.
	Warnings []Warning
}

// Add compares an old policy with that of a realm. It keeps only the paths that start or end at a
// container of concerned, which is some or all of that realm. seen has the flows of those containers.
func (c *Change) Add(old *spec.Policy, realm *spec.Evaluator, concerned spec.Realm, seen traffic.Record) {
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
		next = next.Trial()
		if old.Audit {
			old = old.Trial()
		}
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
	if len(next.Audited) > 0 {
		counted := next.Gains(next.Trial(), jobs, realm.Families)
		c.Counted = append(c.Counted, slices.DeleteFunc(counted, unconcerned)...)
	}
	c.Broken = append(c.Broken, traffic.Broken(seen.Flows, old, next)...)
	c.Overflowed = seen.Overflowed
}

// MarshalJSON writes an empty list as one.
func (c Change) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		Lost       []spec.Path    `json:"lost"`
		Gained     []spec.Path    `json:"gained"`
		Counted    []spec.Path    `json:"counted"`
		Broken     []traffic.Line `json:"broken"`
		Overflowed time.Time      `json:"overflowedAt,omitzero"`
		Audited    bool           `json:"audit"`
		Warnings   []Warning      `json:"warnings"`
	}{
		command.ListOf(c.Lost), command.ListOf(c.Gained), command.ListOf(c.Counted),
		traffic.Lines(c.Broken), c.Overflowed, c.Audited, c.Warnings,
	})
}

// PrintChange writes it as a table, or as JSON.
func (c Commands) PrintChange(change Change) error {
	if c.JSON {
		return command.PrintJSON(c.Program, change)
	}
	c.warnOfOverflow(change.Overflowed)
	c.Warn(change.Warnings)
	table := command.NewTable("CHANGE", "FROM", "TO", "PORTS")
	for _, p := range change.Lost {
		table.AddColoured(command.Red, "loses", p.From, p.To, p.Ports.String())
	}
	for _, p := range change.Gained {
		table.AddColoured(command.Green, "gains", p.From, p.To, p.Ports.String())
	}
	for _, p := range change.Counted {
		table.AddColoured(command.Yellow, "audits", p.From, p.To, p.Ports.String())
	}
	if table.Len()+len(change.Broken) == 0 {
		return c.Println("No running job would lose or gain anything.")
	}
	if change.Audited {
		c.Notef("the policy is in audit mode, so this is what would be counted; nothing is dropped")
	}
	if table.Len() > 0 {
		if err := c.PrintTable(table); err != nil {
			return err
		}
	}
	return c.printBroken(change)
}

func (c Commands) printBroken(change Change) error {
	lines := flowLines(traffic.Lines(change.Broken))
	if len(lines) == 0 {
		return nil
	}
	if err := c.Println("", "The policy would deny "+command.Count(len(lines), "flow")+" that jobs have used:"); err != nil {
		return err
	}
	return c.PrintTable(lines.table())
}

// Change returns what running jobs would lose and gain if the view's draft took the place of the policy in force.
func (v View) Change() Change {
	change := Change{Warnings: WarningsIn(v.Evaluator)}
	change.Add(v.InForce, v.Evaluator, v.Realm, v.Seen)
	return change
}
