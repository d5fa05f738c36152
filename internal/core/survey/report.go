package survey

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Report adds a finding, or its details to one that says the same.
func (x *Survey) Report(f Finding) {
	at := slices.IndexFunc(x.Findings, func(o Finding) bool {
		return o.Code == f.Code && o.Network == f.Network && o.File == f.File && o.Cause == f.Cause
	})
	if at < 0 {
		x.Findings = append(x.Findings, f)
		return
	}
	known := &x.Findings[at]
	known.Severity = min(known.Severity, f.Severity)
	for _, detail := range f.Details {
		if !slices.Contains(known.Details, detail) {
			known.Details = append(known.Details, detail)
		}
	}
}

// ReportIn adds a finding about a place in a conflist.
func (x *Survey) ReportIn(file *conflist.File, at conflist.Position, f Finding) {
	f.Network, f.File, f.Line, f.Column = file.Name, file.Path, at.Line, at.Column
	x.Report(f)
}

// Failed reports that a check could not do what it names, unless err is nil.
func (x *Survey) Failed(what string, err error) {
	if err != nil {
		x.Report(Finding{Severity: Error, Code: CheckFailed, Cause: fmt.Sprintf("cannot %s: %s", what, cnierr.Message(err)),
			Fix: "remove that cause, and run " + x.CommandOnFiles("doctor") + " again"})
	}
}

// CommandOnFiles is finding.Command for one that must read the conflists that we have read.
func (x *Survey) CommandOnFiles(name string) string {
	return commandWith(name, slices.Concat(x.ConflistArgs(), x.NomadArgs(), x.DockerArgs()))
}

// CommandOnNomad is finding.Command for one that needs Nomad's settings or its Docker, and no conflist.
func (x *Survey) CommandOnNomad(name string) string {
	return commandWith(name, slices.Concat(x.NomadArgs(), x.DockerArgs()))
}

func commandWith(name string, args []string) string {
	words := []string{name}
	for _, arg := range args {
		words = append(words, conflist.Quote(arg))
	}
	return Command(strings.Join(words, " "))
}
