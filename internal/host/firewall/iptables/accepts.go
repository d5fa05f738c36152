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
// If FORWARD hands every packet to a chain that has both kinds of drop, the jump goes there,
// unless other rules use that chain to drop what they match.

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
		inRange := place.first <= j.index && j.index <= place.last
		return j.chain == place.chain && j.spec == wanted && inRange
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
		chain := Chain{admitChain.Table, name}
		others := 0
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

// ending says what becomes of the packets that no rule of a chain accepts or singles out.
type ending int

const (
	// allReturn is a chain without a catch-all.
	allReturn ending = iota
	// someReturn is a chain with a RETURN. If it drops the rest, it is a list of who may pass.
	someReturn
	// noneReturn is a chain that has a catch-all, or leads to one.
	noneReturn
)

// placeIn returns the place among a chain's rules from start on, or in a chain that one of
// them leads to.
func (l Listing) placeIn(chain Chain, start, depth int) (place, ending) {
	const deepest = 16 // The kernel allows no loop, but a reading by name is not atomic.
	rules := l.othersIn(chain)
	p := place{chain: chain, first: start, last: len(rules)}
	for i := start; i < len(rules); i++ {
		rule := rules[i]
		if rule.target == "RETURN" && chain != filterForward {
			return p, someReturn
		}
		if beginsWithCatchAll(rules[i:]) {
			p.last = i
			return p, noneReturn
		}
		next, leads := rule.leadsEveryPacketTo()
		if leads && l.has(next) && depth < deepest {
			inner, end := l.placeIn(next, 0, depth+1)
			holdsDefault := end == noneReturn || (end == allReturn && rule.goTo)
			// The place is deeper still, or comes after a drop in next.
			hasOwnDrops := inner.chain != next || inner.first > 0
			if holdsDefault && hasOwnDrops && l.forwardingJumpsTo(next) == 1 {
				return inner, noneReturn
			}
			if holdsDefault {
				p.last = i
				return p, noneReturn
			}
		}
		if rule.mayDrop() {
			p.first = i + 1
		}
	}
	return p, allReturn
}

// The built-in chains that no forwarded packet passes.
var filterInput, filterOutput = Chain{"filter", "INPUT"}, Chain{"filter", "OUTPUT"}

// forwardingJumpsTo counts the rules that lead to a chain, other than those of INPUT and OUTPUT.
func (l Listing) forwardingJumpsTo(c Chain) int {
	jumpsFrom := func(from Chain) (jumps int) {
		for _, rule := range l.othersIn(from) {
			if rule.target == c.Name {
				jumps++
			}
		}
		return jumps
	}
	all := l[c].Jumps
	if all == 0 {
		for from := range l {
			if from.Table == c.Table {
				all += jumpsFrom(from)
			}
		}
	}
	return all - jumpsFrom(filterInput) - jumpsFrom(filterOutput)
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
		if rule.reach != oneProtocol || rule.target != "REJECT" {
			return rule.isCatchAll()
		}
	}
	return false
}
