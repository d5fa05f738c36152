package tool

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/model"
)

// mostRows is how many nodes get a row each.
const mostRows = 20

func printStatus(p *toolcommand.Program, nodes []nodeStatus) error {
	if p.JSON {
		return command.PrintJSON(p, struct {
			Nodes []nodeStatus `json:"nodes"`
		}{command.ListOf(nodes)})
	}
	table := command.NewTable("NODE", "RELEASE", "AGENT", "POLICY", "CONTAINERS", "DOCTOR")
	for _, r := range rowsOf(nodes) {
		table.AddColoured(r.colour, command.Few(r.names), r.release, r.agent, r.policy, strconv.Itoa(r.containers), r.doctor)
	}
	if silent := silentNodes(p, nodes); len(silent) > 0 {
		table.Add(command.Few(silent), "", "no answer", "", "", "")
	}
	if table.Len() == 0 {
		return nil
	}
	if err := p.PrintTable(table); err != nil {
		return err
	}
	if lines := findingLines(p, nodes); len(lines) > 0 {
		return p.Println(lines...)
	}
	return nil
}

// silentNodes returns the names of those that have not even answered in part.
func silentNodes(p *toolcommand.Program, nodes []nodeStatus) (names []string) {
	for _, u := range p.Unanswered() {
		if !slices.ContainsFunc(nodes, func(n nodeStatus) bool { return n.Name == u.Name && n.Client == u.Client }) {
			names = append(names, u.Name)
		}
	}
	return names
}

// state is what a row says of its nodes.
type state struct {
	release, agent, policy, doctor string
	colour                         command.Colour
}

type row struct {
	state
	names      []string
	containers int
}

func rowsOf(nodes []nodeStatus) (rows []row) {
	for _, n := range nodes {
		s := stateOf(n)
		at := slices.IndexFunc(rows, func(r row) bool { return r.state == s })
		if at < 0 || len(nodes) <= mostRows {
			at = len(rows)
			rows = append(rows, row{state: s})
		}
		rows[at].names = append(rows[at].names, n.Name)
		rows[at].containers += n.Containers
	}
	return rows
}

func stateOf(n nodeStatus) state {
	s := state{release: n.Release, agent: "healthy"}
	if len(n.Faults) > 0 {
		s.agent = "unhealthy"
	}

	var policies []string
	for _, policy := range n.Policies {
		policies = model.Union(policies, strings.TrimSpace(cmp.Or(policy.Revision, "none")+" "+policy.Mode))
	}
	s.policy = cmp.Or(strings.Join(policies, ", "), "none")

	warnings := len(slices.DeleteFunc(slices.Clone(n.Findings), toolcommand.Finding.IsError))
	faults := len(n.Findings) - warnings
	switch {
	case faults > 0:
		s.doctor, s.colour = command.Count(faults, "error")+", "+command.Count(warnings, "warning"), command.Red
	case warnings > 0:
		s.doctor, s.colour = command.Count(warnings, "warning"), command.Yellow
	default:
		s.doctor, s.colour = "ok", command.Green
	}
	return s
}

// findingLines shows each kind of finding once, as the first node that has it words it. The errors come first.
func findingLines(p *toolcommand.Program, nodes []nodeStatus) (lines []string) {
	type kind struct {
		toolcommand.Finding
		names []string
	}
	var kinds []kind
	for _, n := range nodes {
		for _, f := range slices.Concat(agentFindings(n), n.Findings) {
			at := slices.IndexFunc(kinds, func(k kind) bool { return k.Code == f.Code && k.Severity == f.Severity && k.Network == f.Network })
			if at < 0 {
				at = len(kinds)
				kinds = append(kinds, kind{Finding: f})
			}
			kinds[at].names = model.Union(kinds[at].names, n.Name)
		}
	}
	slices.SortStableFunc(kinds, func(a, b kind) int { return cmp.Compare(a.Severity, b.Severity) })

	for _, k := range kinds {
		colour := command.Yellow
		if k.IsError() {
			colour = command.Red
		}
		lines = append(lines, "",
			p.Paint(colour, model.Printable(k.Severity))+model.Printable(fmt.Sprintf(" %s on %s", k.Code, command.Few(k.names))),
			model.Printable(fmt.Sprintf("  %s: %s", k.names[0], k.Cause)),
			model.Printable("  fix: "+k.Fix))
	}
	return lines
}

func agentFindings(n nodeStatus) (findings []toolcommand.Finding) {
	for _, fault := range n.Faults {
		findings = append(findings, toolcommand.Finding{
			Severity: "error", Code: "agent-unhealthy", Cause: fault, Fix: "see `journalctl -u nomad-bridge-agent` there",
		})
	}
	return findings
}
