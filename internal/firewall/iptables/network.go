package iptables

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// ownChain holds the networks' rules of one stage. Nobody else writes it.
type ownChain struct {
	Chain
	stage  firewall.Stage
	parent string
}

var guardChain = Chain{"mangle", "NOMAD-CNI-GUARD"}

var ownChains = []ownChain{
	{Chain{"mangle", "NOMAD-CNI-LOOPBACK"}, firewall.Arrival, "PREROUTING"},
	{guardChain, firewall.Guard, "FORWARD"},
	// Below CNI-FORWARD, so that admin chains and stock isolation come first.
	{admitChain, firewall.Admit, forwardChain.Name},
	{Chain{"nat", "NOMAD-CNI-MASQ"}, firewall.SourceNAT, "POSTROUTING"},
}

func diffNetworks(s *script, have Listing, want model.Rules, family model.Family) {
	byStage := map[firewall.Stage][]string{}
	for _, rule := range firewall.Rules(want, model.IPTables) {
		if model.FamilyOf(rule.Subnet.Addr()) == family {
			byStage[rule.Stage] = append(byStage[rule.Stage], render(rule))
		}
	}
	for _, own := range ownChains {
		if have.Illegible(own.Table) {
			continue
		}
		own.diff(s, have, firewall.Interleave(byStage[own.stage], have[own.Chain].Rules,
			func(a, b string) bool { return a == b },
			func(spec string) bool {
				return s.KeepOrphanRule(want, model.IPTables, Split(spec).Value("--comment"))
			}))
	}
}

func (c ownChain) diff(s *script, have Listing, rules []string) {
	if len(rules) == 0 {
		if have.has(c.Chain) {
			s.Note(model.Stale, "chain "+c.String())
			s.remove(have, c.Chain, c.parent)
		}
		return
	}
	if !slices.Equal(rules, have[c.Chain].Rules) {
		if slices.ContainsFunc(rules, func(spec string) bool { return have.count(c.Chain, spec) == 0 }) {
			s.Note(model.Missing, "rules in "+c.String())
			s.Flushed = s.Flushed || len(have[c.Chain].Rules) == 0
		} else {
			s.Note(model.Stale, "rules in "+c.String())
		}
		s.replace(c.Chain, rules)
	}
	// Drops must precede other programs' accepts; our accepts must not.
	s.ensure(have, Chain{c.Table, c.parent}, "-j "+c.Name, c.Table == "mangle")
}

var connSpecs = map[firewall.Conn]string{
	firewall.Mapped:         "-m conntrack --ctstate DNAT",
	firewall.MappedInbound:  "-m conntrack --ctstate DNAT --ctdir ORIGINAL",
	firewall.MappedLoopback: "-m conntrack --ctstate DNAT --ctorigdst " + model.Loopback.String() + " --ctdir ORIGINAL",
	firewall.Solicited:      "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT",
	firewall.Unsolicited:    "-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT",
	firewall.Invalid:        "-m conntrack --ctstate INVALID",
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
	if words = append(words, commentSpec(r.Comment()), "-j", actionSpecs[r.Action]); r.Action == firewall.SetMark {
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
