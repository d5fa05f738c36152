package spec

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// comparison is some jobs under two policies. Trying every pair of jobs would take long even if nothing
// differed. So it sorts the jobs into classes, and knows for each class which others are worth trying.
type comparison struct {
	// other is nil if it allows nothing.
	own, other *Policy
	families   []model.Family
	classes    []*class

	// matchedBy has the classes that a selector matches.
	matchedBy map[Selector][]*class
	// admitting has the classes whose ingress entries have a selector, under the own policy.
	admitting map[Selector][]*class
	// open has the classes that may admit a container without naming it, by their isolation.
	open map[string][]*class
}

// node is an endpoint under each policy of a comparison.
type node struct{ own, other Party }

// class is the task groups that neither policy can tell apart. Its node is one of them.
type class struct {
	node
	number int
	names  []string
	// selectors are those of either policy that match it.
	selectors []Selector
	// unchanged says for each direction that both policies limit it alike.
	unchanged [2]bool
}

func newComparison(own, other *Policy, jobs []model.Job, families []model.Family) *comparison {
	c := &comparison{
		own: own, other: other, families: families,
		matchedBy: map[Selector][]*class{}, admitting: map[Selector][]*class{}, open: map[string][]*class{},
	}
	either := cmp.Or(other, own)
	selectors := indexOf(own, either)
	seen := map[model.Job]bool{}
	byTraits := map[string]*class{}
	for _, job := range jobs {
		job = job.Identity()
		if seen[job] {
			continue
		}
		seen[job] = true

		matching := selectors.matching(job)
		traits := fmt.Sprint(matching)
		if own.IsolateNamespaces || either.IsolateNamespaces {
			traits += job.Namespace
		}
		e := Endpoint{Kind: Container, Job: job}
		if byTraits[traits] == nil {
			byTraits[traits] = c.addClass(e, matching)
		}
		byTraits[traits].names = append(byTraits[traits].names, e.String())
	}
	for _, class := range c.classes {
		slices.Sort(class.names)
	}
	return c
}

func (c *comparison) addClass(e Endpoint, selectors []Selector) *class {
	added := &class{number: len(c.classes), selectors: selectors}
	c.classes = append(c.classes, added)
	added.own = c.own.Party(e)
	if c.other != nil {
		added.other = c.other.Party(e)
		added.unchanged[Egress] = sameLimits(added.node, Egress)
		added.unchanged[Ingress] = sameLimits(added.node, Ingress) && added.own.isolated == added.other.isolated
	}

	for _, s := range selectors {
		c.matchedBy[s] = append(c.matchedBy[s], added)
	}
	for peer := range added.own.peers(Ingress) {
		if peer.Kind.BySelector() {
			c.admitting[peer.Selector] = append(c.admitting[peer.Selector], added)
		}
	}
	if !added.own.namesEveryContainer(Ingress) {
		isolation := added.own.isolation()
		c.open[isolation] = append(c.open[isolation], added)
	}
	return added
}

// possibleServers returns, each once, at least those classes that the own policy lets a client reach.
func (c *comparison) possibleServers(client *class) (servers []*class) {
	switch {
	case client.own.namesEveryContainer(Egress):
		for peer := range client.own.peers(Egress) {
			servers = append(servers, c.matchedBy[peer.Selector]...)
		}
	case c.own.IsolateNamespaces && !client.own.isolated:
		return c.classes
	default:
		servers = slices.Concat(c.open[""], c.open[client.own.isolation()])
		for _, s := range client.selectors {
			servers = append(servers, c.admitting[s]...)
		}
	}
	slices.SortFunc(servers, func(a, b *class) int { return cmp.Compare(a.number, b.number) })
	return slices.Compact(servers)
}

// isolation returns the namespace to which "isolateNamespaces" keeps the party's clients, or "".
func (p Party) isolation() string {
	if p.isolated {
		return p.Job.Namespace
	}
	return ""
}

// peers yields those of all entries that apply to the party in a direction.
func (p Party) peers(d Direction) iter.Seq[*Peer] {
	return func(yield func(*Peer) bool) {
		for _, rule := range p.rules[d] {
			for _, entry := range rule.Entries[d] {
				for i := range entry.Peers {
					if !yield(&entry.Peers[i]) {
						return
					}
				}
			}
		}
	}
}

// namesEveryContainer reports whether the party agrees, in a direction, only to containers that a selector names.
func (p Party) namesEveryContainer(d Direction) bool {
	for peer := range p.peers(d) {
		if peer.Kind == AnyPeer {
			return false
		}
	}
	return len(p.rules[d]) > 0
}

// sameLimits reports whether the rules for a direction read the same under both policies.
func sameLimits(n node, d Direction) bool {
	samePeer := func(a, b Peer) bool {
		return a.Kind == b.Kind && a.Selector == b.Selector && a.CIDR == b.CIDR && a.Domain == b.Domain
	}
	sameEntry := func(a, b Entry) bool {
		return slices.Equal(a.Ports, b.Ports) && slices.EqualFunc(a.Peers, b.Peers, samePeer)
	}
	sameRule := func(a, b *Rule) bool { return slices.EqualFunc(a.Entries[d], b.Entries[d], sameEntry) }
	return slices.EqualFunc(n.own.rules[d], n.other.rules[d], sameRule)
}
