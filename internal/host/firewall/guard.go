package firewall

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// namedGuard starts the purpose of a guard's rules, unless it is for every link.
const namedGuard = "stays off "

// guardRules drop what arrives on a link from or for 127.0.0.0/8. They act after routing, so that
// a forwarded packet of a settled connection meets none of them.
func guardRules(link model.LinkPattern) []Rule {
	drop := Rule{Subnet: model.Loopback, Purpose: namedGuard + string(link), In: is(string(link)), Action: Drop}
	if link == model.EveryLink {
		drop.Purpose = "stays on this host"
		drop.In = not("lo")
	}

	from := drop
	from.Src = is(model.Loopback)
	to := drop
	to.Dst = is(model.Loopback)
	// NAT gives that address back to the replies to the host's own clients. They get a rule of their
	// own, since `nft list ruleset` loses the negation of "SNAT" in an iptables rule.
	replies := to
	replies.Conn = Translated
	replies.Action = Return
	toMappedPort := drop
	toMappedPort.Conn = MappedLoopback

	return slices.Concat(inStage(Input, from, replies, to), inStage(Guard, from, toMappedPort))
}

func inStage(stage Stage, rules ...Rule) []Rule {
	for i := range rules {
		rules[i].Stage = stage
	}
	return rules
}

// IsNetworks reports whether the rule with this comment is neither a guard nor an early exit.
func IsNetworks(comment string) bool {
	subnet := SubnetOf(comment)
	return subnet != model.Loopback && subnet.Bits() != 0
}

// KeepOrphanRule is KeepOrphan for the rule with this comment. A guard that has to stay
// is listed in OrphanGuards.
func (r *Findings) KeepOrphanRule(want Target, backend model.Backend, comment string) bool {
	if IsNetworks(comment) {
		return r.KeepOrphan(want, SubnetOf(comment))
	}
	if SubnetOf(comment) != model.Loopback {
		return false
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
