package iptables

import (
	"maps"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Our accepts are there to overrule a default, and nothing else. A default is the policy of
// FORWARD, or a catch-all: a rule that drops or rejects whatever gets that far. So the jump
// to them goes after every rule that may drop some packets and not others, and before the
// catch-all:
//
//	-A FORWARD -j CNI-FORWARD          the admin chains
//	-A FORWARD -j f2b-recidive         may drop, now or later
//	-A FORWARD -s 203.0.113.9 -j DROP
//	-A FORWARD -j NOMAD-CNI-FORWARD    our accepts
//	-A FORWARD -j LOG                  tells of what the default is about to drop
//	-A FORWARD -j REJECT               the catch-all
//
// If FORWARD hands every packet to a chain that has both kinds of drop, the jump goes there.

// admitJump is the rule of FORWARD that leads to our accepts.
var admitJump = "-j " + admitChain.Name

// nestedAdmitJump is the rule for any other chain. INPUT and OUTPUT may lead there too, so
// it takes only packets that are neither from nor to the host.
func nestedAdmitJump(family model.Family) string {
	jump := "-m addrtype ! --src-type LOCAL ! --dst-type LOCAL -m addrtype --dst-type UNICAST " + admitJump
	if family == model.IPv6 { // the match cannot tell whose a link-local address is
		return "! -d fe80::/10 " + jump
	}
	return jump
}

// placeAccepts leaves exactly one jump to our accepts, in its place.
func (s *script) placeAccepts(have Listing, family model.Family) {
	have = maps.Clone(have)
	have[filterForward] = Content{Rules: s.preview(have, filterForward)}
	place := have.placeOfAccepts()
	wanted := admitJump
	if place.chain != filterForward {
		wanted = nestedAdmitJump(family)
	}

	jumps := have.admitJumps()
	inPlace := slices.ContainsFunc(jumps, func(j admitJumpAt) bool {
		return j.chain == place.chain && j.spec == wanted && place.first <= j.index && j.index <= place.last
	})
	switch {
	case len(jumps) == 0:
		s.Note(model.Missing, "rule in "+place.chain.String()+": "+wanted)
		s.Flushed = true
	case !inPlace:
		s.Note(model.OrderDrift, "jump to "+admitChain.Name+" is not between the drops and the default of "+place.chain.String())
	case len(jumps) > 1:
		s.Note(model.Duplicated, "jump to "+admitChain.String())
	default:
		return
	}
	for _, j := range jumps {
		s.edit("-D", j.chain, j.spec)
	}
	s.insert(place.chain, place.first, len(have.othersIn(place.chain)), wanted)
}

// admitJumpAt is a jump to our accepts. index counts the other rules before it.
type admitJumpAt struct {
	chain Chain
	spec  string
	index int
}

func (l Listing) admitJumps() (jumps []admitJumpAt) {
	for _, name := range l.callers(admitChain) {
		chain, others := Chain{admitChain.Table, name}, 0
		for _, spec := range l[chain].sketched() {
			if target(spec) == admitChain.Name {
				jumps = append(jumps, admitJumpAt{chain, spec, others})
			} else {
				others++
			}
		}
	}
	return jumps
}

// place is where the jump to our accepts may be: in a chain, after at least first and at
// most last of its other rules.
type place struct {
	chain       Chain
	first, last int
}

// placeOfAccepts looks only below the jump to the admin chains. We put that one above any
// catch-all, so a drop of everything that precedes it is the operator's later choice.
func (l Listing) placeOfAccepts() place {
	start := 1 + slices.IndexFunc(l.othersIn(filterForward), func(r outline) bool { return r.target == forwardChain.Name })
	p, _ := l.placeIn(filterForward, start, 0)
	return p
}

// placeIn returns the place among a chain's rules from start on, or in a chain that one of
// them leads to. final says that no packet comes back from the chain.
func (l Listing) placeIn(chain Chain, start, depth int) (p place, final bool) {
	const deepest = 16 // the kernel allows no loop, but a reading by name is not atomic
	rules := l.othersIn(chain)
	p = place{chain: chain, first: start, last: len(rules)}
	for i := start; i < len(rules); i++ {
		rule := rules[i]
		if rule.target == "RETURN" && chain != filterForward {
			return p, false // a drop that only some packets escape is a list of who may pass
		}
		if beginsWithCatchAll(rules[i:]) {
			p.last = i
			return p, true
		}
		if next, leads := rule.leadsEveryPacketTo(); leads && l.has(next) && depth < deepest {
			inner, final := l.placeIn(next, 0, depth+1)
			hasOwnDrops := inner.chain != next || inner.first > 0
			if (final || rule.goTo) && hasOwnDrops {
				return inner, true
			}
			if final || rule.goTo {
				p.last = i
				return p, true
			}
		}
		if rule.mayDrop() {
			p.first = i + 1
		}
	}
	return p, false
}

// othersIn returns a chain's rules, less the jumps to our accepts.
func (l Listing) othersIn(chain Chain) (rules []outline) {
	for _, spec := range l[chain].sketched() {
		if target(spec) != admitChain.Name {
			rules = append(rules, outlineOf(spec))
		}
	}
	return rules
}

// beginsWithCatchAll allows for a catch-all in several rules, which rejects each protocol
// in its own way.
func beginsWithCatchAll(rules []outline) bool {
	for _, rule := range rules {
		if rule.scope != oneProtocol || rule.target != "REJECT" {
			return rule.isCatchAll()
		}
	}
	return false
}
