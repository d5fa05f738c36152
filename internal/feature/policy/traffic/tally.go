package traffic

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

// maxAddrs is how many machines are told apart among the flows that are otherwise alike. More than that
// become one flow, with the longest prefix that holds them all. So a public server's clients take no room.
const maxAddrs = 32

// innerBlocks are the addresses that are not on the internet. No prefix is widened beyond its block.
var innerBlocks = []string{"10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fe80::/10"}

// Tally adds flows up. Its zero value is empty.
type Tally struct {
	groups map[groupKey][]share
	// keys has those of groups in the order of their arrival.
	keys   []groupKey
	blocks []netip.Prefix

	began, overflowed time.Time
}

// groupKey is a flow without its counts, and with a whole block in the place of a machine's address.
type groupKey struct {
	network  string
	side     Side
	from, to End
	port     spec.Port
}

// share is the part that some addresses have in a group. Between two containers there is one, with no prefix.
type share struct {
	prefix      netip.Prefix
	connections uint64
	last        time.Time
}

func (s *share) absorb(other share) {
	s.connections += other.connections
	s.last = later(s.last, other.last)
	for s.prefix.IsValid() && !holds(s.prefix, other.prefix) {
		s.prefix, _ = s.prefix.Addr().Prefix(s.prefix.Bits() - 1) // Both are of one block, so this ends there.
	}
}

func holds(outer, inner netip.Prefix) bool {
	return outer == inner || (outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr()))
}

func parseBlocks() (blocks []netip.Prefix) {
	for _, text := range innerBlocks {
		blocks = append(blocks, netip.MustParsePrefix(text))
	}
	return blocks
}

// blockOf returns the inner block that holds a prefix, or else all of its family.
func (t *Tally) blockOf(prefix netip.Prefix) netip.Prefix {
	if !prefix.IsValid() {
		return prefix
	}
	if t.blocks == nil {
		t.blocks = parseBlocks()
	}
	for _, block := range t.blocks {
		if holds(block, prefix) {
			return block
		}
	}
	return netip.PrefixFrom(prefix.Addr(), 0).Masked()
}

// split takes a flow apart. One end of each is a container, so it has at most one prefix.
func (t *Tally) split(f Flow) (groupKey, share) {
	key := groupKey{f.Network, f.Side, f.From, f.To, f.Port}
	key.from.Prefix = t.blockOf(f.From.Prefix)
	key.to.Prefix = t.blockOf(f.To.Prefix)
	return key, share{cmp.Or(f.From.Prefix, f.To.Prefix), f.Connections, f.Last}
}

// Has reports whether the tally has counted a flow's like.
func (t *Tally) Has(f Flow) bool {
	key, asked := t.split(f)
	return slices.ContainsFunc(t.groups[key], func(s share) bool { return holds(s.prefix, asked.prefix) })
}

// Add counts a flow.
func (t *Tally) Add(f Flow) {
	key, added := t.split(f)
	shares, known := t.groups[key]
	if t.groups == nil {
		t.groups = map[groupKey][]share{}
	}
	if !known {
		t.keys = append(t.keys, key)
	}
	if at := slices.IndexFunc(shares, func(s share) bool { return holds(s.prefix, added.prefix) }); at >= 0 {
		shares[at].absorb(added)
		return
	}

	var apart []share
	for _, s := range shares {
		if len(shares) >= maxAddrs || holds(added.prefix, s.prefix) {
			added.absorb(s)
		} else {
			apart = append(apart, s)
		}
	}
	t.groups[key] = append(apart, added)
}

// AddRecord counts all of a record.
func (t *Tally) AddRecord(r Record) {
	for _, f := range r.Flows {
		t.Add(f)
	}
	t.began = later(t.began, r.Began)
	t.Overflow(r.Overflowed)
}

// Overflow notes that a flow was left out at some moment.
func (t *Tally) Overflow(at time.Time) { t.overflowed = later(t.overflowed, at) }

// Record returns the sums, for a tally of one node.
func (t *Tally) Record() Record { return t.record(t.keys) }

// ClusterRecord returns the sums for a tally of several nodes, in which the nodes at both ends have counted
// a connection between them. It takes the side that has counted more, since some nodes may be missing.
func (t *Tally) ClusterRecord() Record {
	sum := func(key groupKey, side Side) (connections uint64, seen bool) {
		key.side = side
		for _, s := range t.groups[key] {
			connections += s.connections
		}
		return connections, len(t.groups[key]) > 0
	}
	r := t.record(slices.DeleteFunc(slices.Clone(t.keys), func(key groupKey) bool {
		left, seenLeaving := sum(key, Leaving)
		arrived, seenArriving := sum(key, Arriving)
		switch key.side {
		case Leaving:
			return left < arrived || (left == 0 && !seenArriving)
		case Arriving:
			return arrived == 0 || (seenLeaving && arrived <= left)
		default:
			return false
		}
	}))
	for i := range r.Flows {
		r.Flows[i].Connections = max(r.Flows[i].Connections, 1) // Both nodes have found it open.
	}
	return r
}

func (t *Tally) record(keys []groupKey) Record {
	r := Record{Flows: make([]Flow, 0, len(keys)), Began: t.began, Overflowed: t.overflowed}
	for _, key := range keys {
		for _, s := range t.groups[key] {
			f := Flow{key.network, key.side, key.from, key.to, key.port, s.connections, s.last}
			if f.From.Prefix.IsValid() {
				f.From.Prefix = s.prefix
			} else if f.To.Prefix.IsValid() {
				f.To.Prefix = s.prefix
			}
			r.Flows = append(r.Flows, f)
		}
	}
	return r
}

// Limited returns the record with at most so many flows. The namespaces that have the most lose those with
// the fewest connections, so a tenant that scans the network pushes out nobody else's.
func (r Record) Limited(limit int, now time.Time) Record {
	if len(r.Flows) <= limit {
		return r
	}
	flows := slices.Clone(r.Flows)
	slices.SortStableFunc(flows, func(a, b Flow) int { return cmp.Or(cmp.Compare(b.Connections, a.Connections), b.Last.Compare(a.Last)) })

	// Each round has the next flow of every namespace.
	var rounds [][]Flow
	taken := map[string]int{}
	for _, f := range flows {
		namespace := cmp.Or(f.From.Job.Namespace, f.To.Job.Namespace)
		round := taken[namespace]
		taken[namespace]++
		if round == len(rounds) {
			rounds = append(rounds, nil)
		}
		rounds[round] = append(rounds[round], f)
	}
	r.Flows = slices.Concat(rounds...)[:limit]
	r.Overflowed = now
	return r
}

// Line is the flows that read the same, as a command prints them.
type Line struct {
	From        string    `json:"from"`
	To          string    `json:"to"`
	Port        string    `json:"port"`
	Connections uint64    `json:"connections"`
	Last        time.Time `json:"lastSeen"`
	port        spec.Port
}

// Lines returns those of some flows, in the order of their clients, servers and ports.
func Lines(flows []Flow) []Line {
	all := make([]Line, len(flows))
	for i, f := range flows {
		all[i] = Line{f.From.String(), f.To.String(), f.Port.String(), f.Connections, f.Last, f.Port}
	}
	compare := func(a, b Line) int {
		return cmp.Or(strings.Compare(a.From, b.From), strings.Compare(a.To, b.To), cmp.Compare(a.port, b.port))
	}
	slices.SortFunc(all, compare)

	lines := all[:0]
	for _, line := range all {
		if n := len(lines); n > 0 && compare(lines[n-1], line) == 0 {
			lines[n-1].Connections += line.Connections
			lines[n-1].Last = later(lines[n-1].Last, line.Last)
		} else {
			lines = append(lines, line)
		}
	}
	return lines
}
