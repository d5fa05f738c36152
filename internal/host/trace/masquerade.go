package trace

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// Masquerading says whether a packet leaves with another source address.
type Masquerading int

// The outcomes, from the least to the most certain.
const (
	NotMasqueraded Masquerading = iota
	PerhapsMasqueraded
	Masqueraded
)

// Masquerade sends a packet that has passed Departure through the chains that translate
// its source, and returns it with the marks that it has got there. The kernel tries
// them in the order of their priorities, until one translates.
func (f Firewall) Masquerade(p Packet) (Packet, Masquerading) {
	type step struct {
		priority int
		take     func() Masquerading
	}
	var steps []step
	for _, r := range []*Ruleset{f.Current, f.Other} {
		steps = append(steps, step{sourceNAT, func() Masquerading {
			end := r.follow(iptables.Chain{Table: "nat", Name: Departure.chain}, &p)
			return masquerading(end.Target == "MASQUERADE" || end.Target == "SNAT", end.Doubtful)
		}})
	}
	for _, base := range f.nativeNATChains(Departure, p.IPv6) {
		steps = append(steps, step{int(*base.Priority), func() Masquerading {
			w := &walk{Foreign: f.Foreign, table: base.Table, packet: &p}
			end, _ := w.chain(base.Name, true, 0)
			return masquerading(end == translated, w.doubtful)
		}})
	}
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.priority, b.priority) })
	outcome := NotMasqueraded
	for _, s := range steps {
		outcome = max(outcome, s.take())
		if outcome == Masqueraded {
			break
		}
	}
	return p, outcome
}

func masquerading(translates, doubtful bool) Masquerading {
	switch {
	case translates:
		return Masqueraded
	case doubtful:
		return PerhapsMasqueraded
	}
	return NotMasqueraded
}
