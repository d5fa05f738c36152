package firewall

import (
	"slices"

	"nomad-bridge-cni/internal/model"
)

// DirectRules returns the limits on connections straight to a container, for a feature that translates
// destinations itself. The stage Guard takes every translated connection for one to a mapped port.
func DirectRules(want model.Rules) (rules []Rule) {
	for _, wanted := range want.Subnets {
		s := subnet(wanted)
		rules = append(rules, s.in(Guard, s.ingressRules(joinedWith(want, s)))...)
	}
	return slices.DeleteFunc(withoutRepeats(rules), func(r Rule) bool { return r.Conn == Mapped })
}
