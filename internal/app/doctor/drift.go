package doctor

import (
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model"
)

// checkDrift reports the differences that the reconciler has found between the host and the ledger.
func checkDrift(x *survey.Survey) {
	inUse := survey.ErrorIf(len(x.Seen.In(model.Attached)) > 0)
	kinds := map[model.DriftKind]survey.Finding{
		model.Missing:  {Severity: inUse, Code: survey.RulesMissing, Cause: "rules are missing, as after a firewall reload"},
		model.Shadowed: {Severity: survey.Error, Code: survey.RulesShadowed, Cause: "older rules for the same host ports come first"},
		model.OrderDrift: {
			Severity: inUse,
			Code:     survey.RulesOrder,
			Cause:    "our accepts belong after your drops and Docker's, and before any catch-all",
		},
		model.FirewalldDrift: {
			Severity: inUse,
			Code:     survey.FirewalldWrong,
			Cause:    "firewalld's zones or policies are not as the networks need them",
		},
		model.Duplicated:  {Severity: survey.Warning, Code: survey.RulesDuplicated, Cause: "rules are there more than once"},
		model.Stale:       {Severity: survey.Warning, Code: survey.RulesStale, Cause: "rules serve no running container"},
		model.LinkDrift:   {Severity: inUse, Code: survey.LinkWrong, Cause: "links or routes are not as the networks need them"},
		model.SysctlDrift: {Severity: inUse, Code: survey.SysctlWrong, Cause: "sysctls are not as the networks need them"},
		model.NamespaceDrift: {
			Severity: survey.Error,
			Code:     survey.AllocationCutOff,
			Cause:    "a restart of dockerd has left allocations with no network, and Nomad does not notice",
		},
		model.LeaseDrift: {
			Severity: survey.Warning,
			Code:     survey.LeaseLost,
			Cause:    "addresses in use have no lease, so stock plugins may give them out again",
		},
	}
	for _, d := range x.Seen.Drift {
		// Other kinds are reported elsewhere: unfinished calls as leftovers, and a feature's by that feature.
		if f, worded := kinds[d.Kind]; worded {
			f.Details = []string{d.What}
			f.Fix = x.CommandOnNomad("repair")
			x.Report(f)
		}
	}
}
