package doctor

import (
	"fmt"
	"strings"

	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/firewall/iptables"
)

// The findings about what we share with other programs.
const (
	RulesOrder     Code = "rules-order"
	FirewalldWrong Code = "firewalld-wrong"
	AdminRulesLost Code = "admin-rules-lost"
)

// checkAdminChains reports the operator's rules that a flush has taken.
func (x *exam) checkAdminChains() {
	for _, chain := range x.seen.AdminChains {
		program := iptables.Program(chain.Family)
		var commands []string
		for i, spec := range chain.Lost {
			words := []string{program, "-I", conflist.Quote(chain.Name), fmt.Sprint(i + 1)}
			for _, word := range iptables.Split(spec) {
				words = append(words, conflist.Quote(word))
			}
			commands = append(commands, strings.Join(words, " "))
		}
		if len(commands) == 0 {
			continue
		}
		if len(x.seen.Drift) > 0 { // the chain itself may be missing
			commands = append([]string{command("repair")}, commands...)
		}
		x.report(Finding{Severity: Error, Code: AdminRulesLost, Details: chain.Lost, Fix: strings.Join(commands, " && "),
			Cause: fmt.Sprintf("a flush has taken your rules from %s chain %s (if they are not wanted, run `%s`)",
				program, chain.Name, command("repair --acknowledge"))})
	}
}
