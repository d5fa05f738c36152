package tables

import (
	"crypto/sha256"
	"encoding/hex"
	"math"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

// group is the containers that any of some selectors picks.
type group struct {
	selectors []spec.Selector
	// set is the name of its set. That depends only on the selectors, so a change of the
	// policy never changes which containers belong in a set.
	set string
}

func newGroup(selectors []spec.Selector) *group {
	var text []byte
	for _, s := range selectors {
		for _, part := range [...]string{s.Namespace, s.Job, s.Group} {
			text = strconv.AppendInt(text, int64(len(part)), 10)
			text = append(text, ':')
			text = append(text, part...)
		}
	}
	return &group{selectors, "jobs_" + shortHash(string(text))}
}

func shortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

// grant lets the containers that a rule selects talk to one peer of one of its entries.
type grant struct {
	subject *group
	peer    *spec.Peer
	// peers is set if the peer is a selector.
	peers *group
	// domains is set if the peer is a domain. The grant then stands for all of the entry's.
	domains *domainList
	ports   spec.Ports
}

// bucket is some grants, which a packet skips unless it is for one of subjects.
type bucket struct {
	subjects *group
	grants   []grant
}

// layout is a policy cut into sets and chains. It does not depend on the containers.
type layout struct {
	*spec.Policy
	index  index
	groups []*group
	// single finds the groups that have one selector.
	single map[spec.Selector]*group
	// domainGrants are the grants that have domains, in either mode.
	domainGrants []grant
	// ruleset has the enforced rules. audited is empty unless some rule's own mode is "audit".
	ruleset
	audited ruleset
}

// ruleset is the rules of one mode.
type ruleset struct {
	// prefix starts the names of its chains.
	prefix string
	// limited holds for each direction the containers that some rule limits.
	limited [2]*group
	// buckets holds the grants by direction and by kind of peer.
	buckets [2][spec.PeerKinds][]bucket
}

func layOut(p *spec.Policy) *layout {
	l := &layout{Policy: p, single: make(map[spec.Selector]*group, 2*len(p.Rules))}
	l.ruleset = l.rulesetOf(p.Rules, "")
	if len(p.Audited) > 0 {
		l.audited = l.rulesetOf(p.Audited, auditPrefix)
	}
	l.index = indexOf(l)
	return l
}

func (l *layout) rulesetOf(rules []spec.Rule, prefix string) ruleset {
	r := ruleset{prefix: prefix}
	for _, d := range spec.Directions() {
		grants := l.grantsIn(rules, d)
		l.domainGrants = append(l.domainGrants, grants[spec.DomainPeer]...)
		r.limited[d] = l.groupOf(limitedIn(rules, d)...)
		for kind, list := range grants {
			r.buckets[d][kind] = l.bucketsOf(list)
		}
	}
	return r
}

// groupOf returns the group of these selectors. It adds one, unless a single selector has one already.
func (l *layout) groupOf(selectors ...spec.Selector) *group {
	if len(selectors) == 1 && l.single[selectors[0]] != nil {
		return l.single[selectors[0]]
	}
	g := newGroup(selectors)
	l.groups = append(l.groups, g)
	if len(selectors) == 1 {
		l.single[selectors[0]] = g
	}
	return g
}

// limitedIn returns the selectors of the rules that limit a direction.
func limitedIn(rules []spec.Rule, d spec.Direction) (selectors []spec.Selector) {
	for i := range rules {
		if rules[i].Limits(d) {
			selectors = append(selectors, rules[i].Select)
		}
	}
	return selectors
}

// grantsIn returns the grants of a direction, by their kind of peer.
func (l *layout) grantsIn(rules []spec.Rule, d spec.Direction) (grants [spec.PeerKinds][]grant) {
	for _, rule := range rules {
		for _, entry := range rule.Entries[d] {
			hasDomainGrant := false
			for i := range entry.Peers {
				g := grant{subject: l.groupOf(rule.Select), peer: &entry.Peers[i], ports: entry.Ports}
				if g.peer.Kind.BySelector() {
					g.peers = l.groupOf(g.peer.Selector)
				}
				if g.peer.Kind == spec.DomainPeer {
					if hasDomainGrant {
						continue
					}
					hasDomainGrant = true
					g.domains = newDomainList(entry.Domains())
				}
				grants[g.peer.Kind] = append(grants[g.peer.Kind], g)
			}
		}
	}
	return grants
}

// bucketsOf cuts n grants into about √n buckets of √n, which keeps a packet's path short.
func (l *layout) bucketsOf(grants []grant) (buckets []bucket) {
	const smallest = 8
	size := max(smallest, int(math.Sqrt(float64(len(grants)))))
	for part := range slices.Chunk(grants, size) {
		subjects := make([]spec.Selector, len(part))
		for i, g := range part {
			subjects[i] = g.subject.selectors[0]
		}
		buckets = append(buckets, bucket{l.groupOf(slices.Compact(subjects)...), part})
	}
	return buckets
}
