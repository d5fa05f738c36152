package iptables

import (
	"slices"
	"strings"
)

// jump is one rule of CNI-HOSTPORT-DNAT.
type jump struct {
	spec, chain string
	// ports are the rule's destinations, as "tcp/80".
	ports []string
	// rank orders the rules; the lowest is first in the chain.
	rank    int
	deleted bool
}

// jumpOrder follows the order of CNI-HOSTPORT-DNAT through a script's edits.
// The first rule that matches a port gets its packets.
type jumpOrder struct {
	byChain     map[string][]*jump
	byPort      map[string][]*jump
	first, last int
}

func newJumpOrder(specs []string, gone map[string]bool) *jumpOrder {
	o := &jumpOrder{byChain: map[string][]*jump{}, byPort: map[string][]*jump{}}
	for _, spec := range specs {
		if !gone[target(spec)] && !isExemption(spec) {
			o.append(spec)
		}
	}
	return o
}

func (o *jumpOrder) append(spec string) {
	o.last++
	j := &jump{spec: spec, chain: target(spec), rank: o.last}
	o.byChain[j.chain] = append(o.byChain[j.chain], j)
	args := Split(spec)
	for port := range strings.SplitSeq(args.Value("--dports")+args.Value("--dport"), ",") {
		port = args.Value("-p") + "/" + port
		j.ports = append(j.ports, port)
		o.byPort[port] = append(o.byPort[port], j)
	}
}

// replace exchanges all jumps to chain for specs.
func (o *jumpOrder) replace(s *script, chain string, specs []string) {
	for _, j := range o.byChain[chain] {
		j.deleted = true
		s.edit("-D", dnatChain, j.spec)
	}
	delete(o.byChain, chain)
	for _, spec := range specs {
		o.append(spec)
		s.edit("-A", dnatChain, spec)
	}
}

// promote moves to the top each jump to chain that has a rival ahead of it,
// unless that rival may precede it. It reports whether any moved.
func (o *jumpOrder) promote(s *script, chain string, mayPrecede func(chain string) bool) (moved bool) {
	for _, j := range o.byChain[chain] {
		shadowed := slices.ContainsFunc(j.ports, func(port string) bool {
			return slices.ContainsFunc(o.byPort[port], func(rival *jump) bool {
				return !rival.deleted && rival.rank < j.rank && !mayPrecede(rival.chain)
			})
		})
		if shadowed {
			o.first--
			j.rank = o.first
			moved = true
			s.edit("-D", dnatChain, j.spec)
			s.edit("-I", dnatChain, j.spec)
		}
	}
	return moved
}
