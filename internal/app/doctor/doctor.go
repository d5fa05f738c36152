package doctor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
)

// Input is what to examine, besides the host.
type Input = survey.Input

// Report is the outcome of an examination.
type Report struct {
	// Findings has the errors first.
	Findings []survey.Finding
	// Paths says where Input.Port leads.
	Paths []PortPath
	// Probes says what answered. It is nil unless Input.Probe is set.
	Probes []Probed
	// Conflists and Running count the conflists and the running containers.
	Conflists, Running int
	// Tables and Notes are what the features have added.
	Tables []survey.Table
	Notes  []survey.Note
}

// Examine runs every check. It fails only if the records cannot be read or ctx ends. A check
// that cannot be made is a finding.
func Examine(ctx context.Context, h *reconcile.Host, in Input) (*Report, error) {
	x, err := survey.Take(ctx, h, in)
	if err != nil {
		return nil, err
	}
	report := &Report{Conflists: len(in.Files), Running: len(x.Containers)}
	runChecks(ctx, x, report)
	// Checks that were cut short would blame what they did not get to see.
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	report.Findings, report.Tables, report.Notes = x.Findings, x.Tables, x.Notes
	slices.SortStableFunc(report.Findings, func(a, b survey.Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return report, nil
}

// HasErrors reports whether any finding is more than a warning.
func (r *Report) HasErrors() bool {
	return slices.ContainsFunc(r.Findings, func(f survey.Finding) bool { return f.Severity == survey.Error })
}

// MarshalJSON gives each of the features' tables and notes a key of its own, beside the core's.
func (r *Report) MarshalJSON() ([]byte, error) {
	var o jsonObject
	addMember(&o, "findings", r.Findings)
	if len(r.Paths) > 0 {
		addMember(&o, "paths", r.Paths)
	}
	if r.Probes != nil {
		addMember(&o, "probes", r.Probes)
	}
	for _, table := range r.Tables {
		addMember(&o, table.Key, table.Rows)
	}
	addMember(&o, "conflists", r.Conflists)
	addMember(&o, "running", r.Running)
	for _, note := range r.Notes {
		addMember(&o, note.Key, note.Value)
	}
	return []byte("{" + o.members.String() + "}"), o.err
}

// jsonObject keeps its members in the order in which they were added, which a map would not.
type jsonObject struct {
	members bytes.Buffer
	err     error
}

func addMember[T any](o *jsonObject, key string, value T) {
	if o.members.Len() > 0 {
		o.members.WriteByte(',')
	}
	encoder := json.NewEncoder(&o.members)
	encoder.SetEscapeHTML(false) // Fixes are shell commands, with "&&" and ">>".
	keyErr := encoder.Encode(key)
	o.members.WriteByte(':')
	o.err = errors.Join(o.err, keyErr, encoder.Encode(value))
}
