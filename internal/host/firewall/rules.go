package firewall

import (
	"slices"

	"nomad-bridge-cni/internal/model"
)

// RulesOf returns the rules that a backend holds, in order within each stage.
func (want Target) RulesOf(backend model.Backend) []Rule {
	var all sections
	for _, guard := range want.LoopbackGuards {
		if guard.Backend == backend {
			all.first = append(all.first, guardRules(guard.Link)...)
		}
	}
	for _, exemption := range want.Exemptions {
		if exemption.Backend == backend {
			all.first = append(all.first, exemptionRule(exemption))
		}
	}
	for _, wanted := range want.Subnets {
		s := subnet(wanted)
		if backend == model.IPTables {
			all.first = append(all.first, s.in(Admit, s.admitRules(), s.spanRules())...)
		}
		if s.Backend == backend {
			all.add(want, s)
		}
	}
	rules := withoutRepeats(slices.Concat(all.first, all.allowFrom, all.ingress, all.noMasquerade))
	return append(earlyExits(rules), rules...)
}

// sections are the parts of the list of rules, in their order. All subnets share one chain
// for each stage, so a rule that returns skips the later rules of the other subnets too.
// Rules that return therefore come after all those that they must not skip.
type sections struct {
	first     []Rule
	allowFrom []Rule
	ingress   []Rule
	// noMasquerade has the rules for outbound traffic of the subnets that have such exceptions.
	noMasquerade []Rule
}

// add adds a subnet's rules of the stages Guard and SourceNAT.
func (all *sections) add(want Target, s subnet) {
	outbound := &all.first
	if len(s.NoMasquerade) > 0 {
		outbound = &all.noMasquerade
	}
	if slices.Contains(want.Sealed, s.family()) {
		all.first = append(all.first, s.in(Guard, s.sealRules())...)
	}
	everyLinkGuarded := slices.Contains(want.LoopbackGuards, model.LoopbackGuard{Backend: s.Backend, Link: model.EveryLink})
	if !everyLinkGuarded {
		all.first = append(all.first, s.in(Guard, s.loopbackRules())...)
	}
	all.first = append(all.first, s.in(Guard, s.mssRules())...)
	*outbound = append(*outbound, s.in(Guard, s.invalidRules())...)
	all.first = append(all.first, s.in(Guard, s.relayRules())...)
	all.first = append(all.first, s.in(Guard, s.markRules())...)
	all.first = append(all.first, s.in(SourceNAT, s.mappedRules())...)
	*outbound = append(*outbound, s.in(SourceNAT, s.outboundRules())...)
	all.allowFrom = append(all.allowFrom, s.in(Guard, s.allowFromRules())...)
	all.ingress = append(all.ingress, s.in(Guard, s.ingressRules(joinedWith(want.Rules, s)))...)
}

// withoutRepeats keeps the first copy of each rule.
func withoutRepeats(all []Rule) []Rule {
	var rules []Rule
	seen := map[Rule]bool{}
	for _, rule := range all {
		if !seen[rule] {
			seen[rule] = true
			rules = append(rules, rule)
		}
	}
	return rules
}

// ExemptionPurpose ends the comment of every rule that keeps clients from mapped ports.
const ExemptionPurpose = "leaves this address to the host"

// exemptionRule belongs to the container's address, so it stays for as long as the
// container's ports do if its record is lost.
func exemptionRule(e model.Exemption) Rule {
	return Rule{
		Stage: Exempt, Subnet: model.HostPrefix(e.Container), Purpose: ExemptionPurpose,
		Dst: is(model.HostPrefix(e.At.Addr())), Protocol: e.Protocol, Port: e.At.Port(), Action: Return,
	}
}

// subnet builds the rules of a model.Subnet.
type subnet model.Subnet

func (s subnet) family() model.Family { return model.FamilyOf(s.Prefix.Addr()) }

// in joins lists of rules, puts them in a stage, and marks them as the subnet's. The rules
// of a part belong to the whole subnet.
func (s subnet) in(stage Stage, lists ...[]Rule) []Rule {
	owner := s.Prefix
	if s.Part {
		owner = s.Peers
	}
	rules := slices.Concat(lists...)
	for i := range rules {
		rules[i].Stage = stage
		rules[i].Subnet = owner
	}
	return rules
}

// to returns a rule for packets on their way to the subnet.
func (s subnet) to(purpose string, conn Conn, action Action) Rule {
	return Rule{Purpose: purpose, Dst: is(s.Prefix), Out: is(s.Link), Conn: conn, Action: action}
}

// from returns a rule for packets that come from the subnet.
func (s subnet) from(purpose string, conn Conn, action Action) Rule {
	return Rule{Purpose: purpose, Src: is(s.Prefix), In: is(s.Link), Conn: conn, Action: action}
}

// outside narrows r to packets that do not come from the subnet. It tests the link
// where there is one, since a source address can be forged.
func (s subnet) outside(r Rule) Rule {
	switch {
	case s.Link != "":
		r.In = not(s.Link)
	case s.Part:
		r.Src = not(s.Peers)
	default:
		r.Src = not(s.Prefix)
	}
	return r
}

// mssRules make TCP choose segments that fit the route, in case the ICMP that would say so is lost.
func (s subnet) mssRules() []Rule {
	if s.Part && s.Routed {
		return nil // The rules of the whole subnet cover it.
	}
	conn := Mapped
	if s.Routed {
		conn = AnyConn
	}
	return []Rule{s.from("MSS fits the route", conn, ClampMSS), s.to("MSS fits the route", conn, ClampMSS)}
}
