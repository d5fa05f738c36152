package survey

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Report adds a finding. If an earlier one has the same cause, that one gets its details
// instead, and the worse of the two severities.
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
		x.Report(Finding{
			Severity: Error,
			Code:     CheckFailed,
			Cause:    fmt.Sprintf("cannot %s: %s", what, cnierr.Message(err)),
			Fix:      "remove that cause, and run " + x.CommandOnFiles("doctor") + " again",
		})
	}
}
