package iptables

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// ownChain holds the networks' rules of one stage. Nobody else writes it.
type ownChain struct {
	Chain
	stage firewall.Stage
	// parent is the built-in chain that leads to it.
	parent string
}

var (
	loopbackChain = Chain{"mangle", "NOMAD-CNI-LOOPBACK"}
	guardChain    = Chain{"mangle", "NOMAD-CNI-GUARD"}
	// manglePrerouting is where releases up to 1.1.0 have put the jump to loopbackChain.
	manglePrerouting = Chain{"mangle", "PREROUTING"}
)

var ownChains = []ownChain{
	{loopbackChain, firewall.Input, "INPUT"},
	{guardChain, firewall.Guard, "FORWARD"},
	{admitChain, firewall.Admit, filterForward.Name},
	{Chain{"nat", "NOMAD-CNI-MASQ"}, firewall.SourceNAT, "POSTROUTING"},
}

// hasServedNetworks reports whether a network has had this backend, as far as our chains tell. A guard of
// 127.0.0.0/8 alone does not count, since that may outlast its network for long.
func (l Listing) hasServedNetworks() bool {
	rules := l[guardChain].Rules
	return l.has(guardChain) && (len(rules) == 0 || slices.ContainsFunc(rules, isNetworks))
}

func isNetworks(spec string) bool { return firewall.IsNetworks(Split(spec).Value("--comment")) }

// diffNetworks brings our own chains in line.
func diffNetworks(s *script, have Listing, want firewall.Target, family model.Family) {
	byStage := renderAll(want, family)
	for _, own := range ownChains {
		if !have.Illegible(own.Table) {
			own.diff(s, have, s.withOrphans(want, byStage[own.stage], have[own.Chain].Rules), family)
		}
	}
}

// renderAll returns the wanted rules of a family by their stage.
func renderAll(want firewall.Target, family model.Family) map[firewall.Stage][]string {
	byStage := map[firewall.Stage][]string{}
	for _, rule := range want.RulesOf(model.IPTables) {
		if model.FamilyOf(rule.Subnet.Addr()) == family {
			byStage[rule.Stage] = append(byStage[rule.Stage], render(rule))
		}
	}
	return byStage
}

// withOrphans returns the wanted rules, and those of the present ones that may serve a
// container whose record is lost.
func (s *script) withOrphans(want firewall.Target, wanted, present []string) []string {
	same := func(a, b string) bool { return a == b }
	orphan := func(spec string) bool { return s.KeepOrphanRule(want, model.IPTables, Split(spec).Value("--comment")) }
	return firewall.Interleave(wanted, present, same, orphan)
}

// diff gives the chain these rules and a jump to it, or removes it if there are none.
func (c ownChain) diff(s *script, have Listing, rules []string, family model.Family) {
	if len(rules) == 0 {
		if have.has(c.Chain) {
			s.Note(model.Stale, "chain "+c.String())
			s.remove(have, c.Chain, have.callers(c.Chain)...)
		}
		return
	}
	if !slices.Equal(rules, have[c.Chain].Rules) {
		lacksOne := slices.ContainsFunc(rules, func(spec string) bool { return have.count(c.Chain, spec) == 0 })
		if lacksOne {
			s.Note(model.Missing, "rules in "+c.String())
			s.Flushed = s.Flushed || len(have[c.Chain].Rules) == 0
		} else {
			s.Note(model.Stale, "rules in "+c.String())
		}
		s.replace(c.Chain, rules)
	}
	if c.Chain == admitChain {
		s.placeAccepts(have, family)
		return
	}
	parent := Chain{c.Table, c.parent}
	jump := "-j " + c.Name
	if c.Chain == loopbackChain && have.count(manglePrerouting, jump) > 0 {
		s.Note(model.Stale, "rule in "+manglePrerouting.String()+": "+jump)
		s.edit("-D", manglePrerouting, jump)
		if have.count(parent, jump) == 0 {
			s.edit("-I", parent, jump) // It has moved, which is no sign of a flush.
		}
		return
	}
	// Our drops must precede other programs' accepts.
	s.ensure(have, parent, jump, c.Table == "mangle")
}

var connSpecs = map[firewall.Conn]string{
	firewall.Mapped:         "-m conntrack --ctstate DNAT",
	firewall.MappedInbound:  "-m conntrack --ctstate DNAT --ctdir ORIGINAL",
	firewall.MappedLoopback: "-m conntrack --ctstate DNAT --ctorigdst " + model.Loopback.String() + " --ctdir ORIGINAL",
	firewall.Solicited:      "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT",
	firewall.Unanswered:     "-m conntrack ! --ctstate RELATED,ESTABLISHED",
	firewall.Invalid:        "-m conntrack --ctstate INVALID",
	firewall.Translated:     "-m conntrack --ctstate SNAT,DNAT",
	firewall.Settled:        "-m conntrack --ctstatus ASSURED",
	firewall.SettledDirect:  "-m conntrack ! --ctstate DNAT --ctstatus ASSURED",
}

var actionSpecs = map[firewall.Action]string{
	firewall.Accept:     "ACCEPT",
	firewall.Drop:       "DROP",
	firewall.Return:     "RETURN",
	firewall.Masquerade: "MASQUERADE",
	firewall.ClampMSS:   "TCPMSS --clamp-mss-to-pmtu",
	firewall.SetMark:    "MARK --set-xmark",
}

// render spells a rule as iptables-save will print it, so that comparing text
// is enough.
func render(r firewall.Rule) string {
	words := slices.Concat(option("-s", r.Src), option("-d", r.Dst), option("-i", r.In), option("-o", r.Out))
	if r.Action == firewall.ClampMSS {
		words = append(words, "-p tcp -m tcp --tcp-flags SYN,RST SYN")
	}
	if r.Port != 0 {
		words = append(words, fmt.Sprintf("-p %[1]s -m %[1]s --dport %[2]d", r.Protocol, r.Port))
	}
	if r.Conn != firewall.AnyConn {
		words = append(words, connSpecs[r.Conn])
	}
	if r.FromHost {
		words = append(words, "-m addrtype --src-type LOCAL")
	}
	mark := fmt.Sprintf("%#[1]x/%#[1]x", r.Mark())
	if r.Marked {
		words = append(words, "-m mark --mark", mark)
	}
	words = append(words, commentSpec(r.Comment()), "-j", actionSpecs[r.Action])
	if r.Action == firewall.SetMark {
		words = append(words, mark)
	}
	return strings.Join(words, " ")
}

func option[T comparable](name string, m firewall.Match[T]) []string {
	switch {
	case !m.Set():
		return nil
	case m.Not:
		return []string{"!", name, fmt.Sprint(m.Value)}
	}
	return []string{name, fmt.Sprint(m.Value)}
}
