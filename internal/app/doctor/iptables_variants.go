package doctor

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model"
)

// checkIPTablesVariants finds rules in the variant of iptables that is not in use.
func checkIPTablesVariants(x *survey.Survey) {
	for _, family := range model.Families {
		current := x.Firewalls[family].Current
		other := x.Firewalls[family].Other
		var chains []string
		for chain, content := range other.Listing {
			if len(content.Rules) > 0 || content.Policy == "DROP" {
				chains = append(chains, other.Program+" "+chain.String())
			}
		}
		slices.Sort(chains)
		if len(chains) > 0 && current.Variant != "" {
			x.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     survey.IPTablesSplit,
				Cause: fmt.Sprintf("iptables is the %s variant, and the %s one has rules too; "+
					"both apply, and neither sees the other's", current.Variant, other.Variant),
				Details: chains,
				Fix:     "make every program use one variant (update-alternatives --config iptables), and reboot",
			})
		}
	}
}
