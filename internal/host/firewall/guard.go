package firewall

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// namedGuard starts the purpose of a guard's rules, unless it is for every link.
const namedGuard = "stays off "

// guardRules drop what arrives on a link from or to 127.0.0.0/8. They act before DNAT
// is undone, while replies to the host's own clients still carry the link's address.
func guardRules(link model.LinkPattern) []Rule {
	rule := Rule{Stage: Arrival, Subnet: model.Loopback, Purpose: namedGuard + string(link), In: is(string(link)), Action: Drop}
	if link == model.EveryLink {
		rule.Purpose = "stays on this host"
		rule.In = not("lo")
	}
	to, from := rule, rule
	to.Dst = is(model.Loopback)
	from.Src = is(model.Loopback)
	return []Rule{to, from}
}

// KeepOrphanRule is KeepOrphan for the rule with this comment. A guard that has to stay
// is listed in OrphanGuards.
func (r *Findings) KeepOrphanRule(want Target, backend model.Backend, comment string) bool {
	if subnet := SubnetOf(comment); subnet != model.Loopback {
		return r.KeepOrphan(want, subnet)
	}
	link := model.EveryLink
	if _, rest, named := strings.Cut(comment, namedGuard); named {
		name, _, _ := strings.Cut(rest, " ")
		link = model.LinkPattern(name)
	}
	wanted := slices.Contains(want.LoopbackGuards, model.LoopbackGuard{Backend: backend, Link: link})
	if wanted || slices.Contains(want.RetiredGuards, link) {
		return false
	}
	r.OrphanGuards = model.Union(r.OrphanGuards, link)
	return true
}
