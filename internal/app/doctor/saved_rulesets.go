package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
)

// savedRulesets are the files that the distributions' nftables.service loads.
var savedRulesets = []string{"/etc/nftables.conf", "/etc/nftables.d/*", "/etc/nftables/*", "/etc/sysconfig/nftables.conf"}

// isPluginChain reports whether we or the stock plugins write an iptables chain. An admin
// chain's rules are the operator's.
func isPluginChain(name string) bool {
	return strings.HasPrefix(strings.TrimPrefix(name, "NOMAD-"), "CNI-") && !strings.HasSuffix(name, "-ADMIN")
}

// checkSavedRulesets finds a saved nftables ruleset with a copy of the plugins' iptables chains,
// before the next boot loads it. iptables cannot read the rules that nft loads from such a copy.
func checkSavedRulesets(x *survey.Survey) {
	declaration := regexp.MustCompile(`(?m)^\s*chain\s+"?` + portmap.DNATChain + `\b|^\s*chain\s+"?NOMAD-CNI-`)
	for _, pattern := range savedRulesets {
		paths, _ := filepath.Glob(pattern) // The pattern is valid.
		for _, path := range paths {
			text, _ := os.ReadFile(path) // A file that cannot be read is passed over.
			if !declaration.Match(text) {
				continue
			}
			x.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     survey.RulesetUnreadable,
				File:     path,
				Cause: "this saved ruleset has a copy of the plugins' iptables chains; " +
					"once nft loads it, iptables cannot read them, and old ports stay open",
				Fix: "remove the chains named CNI-* and NOMAD-CNI-* from the file, with the rules that jump to them",
			})
		}
	}
}

// checkUnreadableTables finds the plugins' chains in a table that iptables cannot read, as after
// nft has loaded a saved copy of them.
func checkUnreadableTables(x *survey.Survey, family model.Family) {
	fw := x.Firewalls[family]
	for _, name := range []string{"nat", "mangle", "filter"} {
		if !fw.Current.Listing.Illegible(name) && !fw.Other.Listing.Illegible(name) {
			continue
		}
		table, chains, jumps := fw.Foreign.Subtree(family == model.IPv6, name, isPluginChain)
		if len(chains) == 0 {
			continue
		}
		stale := describeStalePortChains(x, chains)
		cause := fmt.Sprintf("%s cannot read table %s, as after `nft -f` of a saved ruleset, "+
			"so the plugins' old rules there can be neither mended nor removed", iptables.Program(family), table)
		if len(stale) > 0 {
			cause += ", and old ports lead to whoever has the address now"
		}
		fix := removeChainsCommand(table, chains, jumps) + " && " + survey.Command("repair")
		x.Report(survey.Finding{
			Severity: survey.ErrorIf(len(stale) > 0),
			Code:     survey.RulesetUnreadable,
			Cause:    cause,
			Details:  stale,
			Fix:      fix + " # and keep these chains out of the saved file",
		})
	}
}

func describeStalePortChains(x *survey.Survey, chains []string) (details []string) {
	for _, chain := range chains {
		inUse := slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return c.ChainName("DN-") == chain })
		if strings.HasPrefix(chain, "CNI-DN-") && !inUse {
			details = append(details, "chain "+chain+" maps the ports of a container that is gone")
		}
	}
	return details
}

// removeChainsCommand empties all the chains before it deletes any, since they jump to each other.
func removeChainsCommand(table string, chains []string, jumps []trace.Jump) string {
	var script []string
	for _, jump := range jumps {
		script = append(script, fmt.Sprintf("delete rule %s %s handle %d", table, jump.Chain, jump.Handle))
	}
	for _, verb := range []string{"flush", "delete"} {
		for _, chain := range chains {
			script = append(script, fmt.Sprintf("%s chain %s %s", verb, table, chain))
		}
	}
	return "nft " + conflist.Quote(strings.Join(script, "; "))
}
