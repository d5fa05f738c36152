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
	name      string
}

// set names the group by its selectors, so that a set's members never change with
// the policy.
func (g *group) set() string {
	if g.name == "" {
		var text []byte
		for _, s := range g.selectors {
			for _, part := range [...]string{s.Namespace, s.Job, s.Group} {
				text = append(append(strconv.AppendInt(text, int64(len(part)), 10), ':'), part...)
			}
		}
		g.name = "jobs_" + shortHash(string(text))
	}
	return g.name
}

func shortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

// grant is one peer of one entry.
type grant struct {
	subject *group
	peer    *spec.Peer
	// peers is set for a JobPeer.
	peers *group
	ports spec.Ports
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
	// peers are the groups that a "from" or "to" names.
	peers   []*group
	limited [2]*group
	// buckets holds the grants by direction and by kind of peer.
	buckets [2][spec.HostPeer + 1][]bucket
}

func layOut(p *spec.Policy) *layout {
	l := &layout{Policy: p}
	single := make(map[spec.Selector]*group, 2*len(p.Rules))
	groupOf := func(selectors ...spec.Selector) *group {
		if len(selectors) == 1 && single[selectors[0]] != nil {
			return single[selectors[0]]
		}
		g := &group{selectors: selectors}
		if l.groups = append(l.groups, g); len(selectors) == 1 {
			single[selectors[0]] = g
		}
		return g
	}
	for _, d := range spec.Directions() {
		var limited []spec.Selector
		var grants [spec.HostPeer + 1][]grant
		for i := range p.Rules {
			rule := &p.Rules[i]
			if rule.Limits(d) {
				limited = append(limited, rule.Select)
			}
			for _, entry := range rule.Entries[d] {
				for j := range entry.Peers {
					g := grant{subject: groupOf(rule.Select), peer: &entry.Peers[j], ports: entry.Ports}
					if g.peer.Kind == spec.JobPeer {
						if g.peers = groupOf(g.peer.Selector); !slices.Contains(l.peers, g.peers) {
							l.peers = append(l.peers, g.peers)
						}
					}
					grants[g.peer.Kind] = append(grants[g.peer.Kind], g)
				}
			}
		}
		l.limited[d] = groupOf(limited...)
		for kind, list := range grants {
			// With this size a packet meets as many buckets as it does grants in one.
			size := max(8, int(math.Sqrt(float64(len(list)))))
			for part := range slices.Chunk(list, size) {
				subjects := make([]spec.Selector, len(part))
				for i, g := range part {
					subjects[i] = g.subject.selectors[0]
				}
				l.buckets[d][kind] = append(l.buckets[d][kind], bucket{groupOf(slices.Compact(subjects)...), part})
			}
		}
	}
	l.index = indexOf(l)
	return l
}
