package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// checkAdminChains reports the operator's rules that a flush has taken.
func checkAdminChains(x *survey.Survey) {
	for _, chain := range x.Seen.Notes.AdminChains {
		if len(chain.Lost) == 0 {
			continue
		}
		x.Report(survey.Finding{
			Severity: survey.Error,
			Code:     survey.AdminRulesLost,
			Cause: fmt.Sprintf("a flush has taken your rules from %s chain %s; while one cannot be put back, as when its ipset is gone, "+
				"nothing is forwarded for containers (`%s` gives it up)",
				iptables.Program(chain.Family), chain.Name, survey.Command("repair --acknowledge")),
			Details: chain.Lost,
			Fix:     survey.Command("repair"),
		})
	}
}
