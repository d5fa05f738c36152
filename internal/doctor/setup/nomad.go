package setup

import (
	"strings"

	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/doctor/finding"
	"nomad-bridge-cni/internal/doctor/survey"
)

// CheckNomadConfig reports each of Nomad's configuration files that cannot be read.
func CheckNomadConfig(x *survey.Survey) {
	validate := []string{"nomad config validate"}
	for _, path := range x.NomadPaths {
		validate = append(validate, conflist.Quote(path))
	}
	for _, fault := range x.NomadFaults {
		x.Report(finding.Finding{
			Severity: finding.Error, Code: finding.NomadConfigInvalid,
			File: fault.File, Line: fault.Line, Column: fault.Column,
			Cause:   "cannot read Nomad's configuration: " + fault.Cause,
			Details: []string{"without its settings, the other checks may have looked in the wrong directories"},
			Fix:     "correct it until `" + strings.Join(validate, " ") + "` passes; if Nomad's configuration is elsewhere, give --nomad-config",
		})
	}
}
