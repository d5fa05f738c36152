package oracle

import (
	"math/rand/v2"
	"slices"
	"strings"

	"nomad-bridge-cni/test/lab"
)

// standsFor compares label by label, from the right.
func standsFor(domain, name string) bool {
	want, have := strings.Split(strings.ToLower(domain), "."), strings.Split(name, ".")
	if want[0] != "*" {
		return slices.Equal(want, have)
	}
	return len(have) >= len(want) && slices.Equal(want[1:], have[len(have)-len(want)+1:])
}

// MayLookUp reports whether the agent's resolver asks upstream for a name on a container's behalf.
func (p Policy) MayLookUp(from End, name string) bool {
	if p.Allows(from, End{Host: true}, lab.UDP, 53) {
		return true
	}
	isIt := func(peer Peer) bool { return peer.Domain != "" && standsFor(peer.Domain, name) }
	listsIt := func(e Entry) bool { return slices.ContainsFunc(e.To, isIt) }
	return slices.ContainsFunc(p.Rules, func(r Rule) bool {
		return r.Mode != Audit && r.Select.names(from) && slices.ContainsFunc(r.Egress, listsIt)
	})
}

// RandomDomainPolicy is a RandomPolicy in which most egress entries have some of the domains for peers.
func RandomDomainPolicy(random *rand.Rand, mostRules int, domains ...string) Policy {
	p := RandomPolicy(random, mostRules)
	domain := func() Peer { return Peer{Domain: OneOf(random, domains...)} }
	for _, rule := range p.Rules {
		for i := range rule.Egress {
			if random.IntN(4) != 0 {
				rule.Egress[i].To = append(rule.Egress[i].To, listOf(random, 1, 2, domain)...)
			}
		}
	}
	// Few of those rules select any one container.
	own := Entry{To: []Peer{domain()}, Ports: []string{OneOf(random, "80", "81", "80-81/tcp")}}
	p.Rules = append(p.Rules, Rule{Select: Peer{Namespace: OneOf(random, "*", "*", "prod")}, Egress: []Entry{own}})
	return p
}
