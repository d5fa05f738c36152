package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// checkDuplicateRules finds rules that racing stock plugins have written twice, in chains that
// no record accounts for.
func checkDuplicateRules(x *survey.Survey, family model.Family) {
	r := x.Firewalls[family].Current
	var details, commands []string
	chains := slices.SortedFunc(maps.Keys(r.Rules), func(a, b iptables.Chain) int { return strings.Compare(a.String(), b.String()) })
	for _, chain := range chains {
		stockChain := strings.HasPrefix(chain.Name, "CNI-") || chain.Name == config.NomadAdminChain
		seen := map[string]bool{}
		for _, rule := range r.Rules[chain] {
			stock := stockChain || strings.HasPrefix(rule.Target, "CNI-")
			if stock && seen[rule.Spec] {
				details = append(details, fmt.Sprintf("%s rule in %s: %s", r.Program, chain, rule.Spec))
				commands = append(commands, survey.IPTablesCommand(r.Program, "-D", chain, rule.Spec))
			}
			seen[rule.Spec] = true
		}
	}
	// If the reconciler has found duplicates too, `repair` comes first, and may remove them all.
	if len(details) > 0 && !x.Drifted(model.Duplicated) {
		x.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     survey.RulesDuplicated,
			Cause:    "stock plugins have written " + r.Program + " rules more than once",
			Details:  slices.Compact(details),
			Fix:      strings.Join(commands, " && "),
		})
	}
}

// checkStockRules finds stock containers that have lost rules of their own.
func checkStockRules(x *survey.Survey, family model.Family) {
	r := x.Firewalls[family].Current
	if r.Listing == nil {
		return
	}
	for _, c := range x.Containers {
		unmasked := slices.ContainsFunc(c.Masqueraded, func(m survey.Masqueraded) bool {
			now, _ := m.Dir.Read(m.Addr) // A DEL frees the lease before it removes the rule.
			return now == m.Lease && model.FamilyOf(m.Addr) == family && !r.Jumps("POSTROUTING", c.ChainName(""))
		})
		ports := iptables.Chain{Table: "nat", Name: c.ChainName("DN-")}
		unmapped := len(r.Rules[ports]) > 0 && !r.Jumps(portmap.DNATChain, ports.Name)
		if len(c.Masqueraded) > 0 && (unmasked || unmapped) {
			x.Report(survey.Finding{
				Severity: survey.Error,
				Code:     survey.RulesMissing,
				Network:  c.Network,
				Cause:    "stock containers have lost their masquerading or their ports, as after a firewall reload",
				Details:  []string{fmt.Sprintf("%s %v", c, c.Addrs)},
				Fix:      "replace those allocations with `nomad alloc stop`; repair restores only what this plugin attached",
			})
		}
	}
}
