package doctor

import (
	"errors"
	"io/fs"
	"os"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// checkNomadConfig reports each of Nomad's configuration files that cannot be read, and a
// cni_config_dir that leads nowhere.
func checkNomadConfig(x *survey.Survey) {
	if dir := x.Nomad.CNIConfigDir; dir != "" && isMissing(dir) {
		x.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     survey.NomadConfigInvalid,
			Cause:    "Nomad's cni_config_dir " + dir + " does not exist, so it has no cni/ network",
			Fix:      "correct cni_config_dir in Nomad's client block, or put the conflists there",
		})
	}
	validate := []string{"nomad config validate"}
	for _, path := range x.NomadPaths {
		validate = append(validate, conflist.Quote(path))
	}
	for _, fault := range x.NomadFaults {
		x.Report(survey.Finding{
			Severity: survey.Error,
			Code:     survey.NomadConfigInvalid,
			File:     fault.File,
			Line:     fault.Line,
			Column:   fault.Column,
			Cause:    "cannot read Nomad's configuration: " + fault.Cause,
			Details:  []string{"without its settings, the other checks may have looked in the wrong directories"},
			Fix: "correct it until `" + strings.Join(validate, " ") + "` passes; if Nomad's configuration is elsewhere, " +
				"give --nomad-config",
		})
	}
}

func isMissing(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
