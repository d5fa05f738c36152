package doctor

import (
	"fmt"
	"strings"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/survey"
)

// checkLeftovers reports what gc would remove.
func checkLeftovers(x *survey.Survey) {
	for _, left := range x.Leftovers {
		if left.Kind == heal.LeftLock {
			continue
		}
		words := []string{string(left.Kind)}
		if left.ContainerID != "" {
			words = append(words, "of", left.ContainerID)
		}
		if left.Network != "" {
			words = append(words, "on", left.Network)
		}
		if len(left.Addrs) > 0 {
			words = append(words, fmt.Sprint(left.Addrs))
		}
		x.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     survey.Leftovers,
			Cause:    "dead containers or unfinished calls still hold addresses or rules",
			Details:  []string{strings.Join(words, " ")},
			Fix:      x.CommandOnFiles("gc"),
		})
	}
}
