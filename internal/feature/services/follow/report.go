package follow

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"hash/crc32"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// channelDir is beside the directories of the cluster networks, whose names cannot start with an underscore.
const channelDir = "nomad-bridge-cni/_services/"

// These keep a report within the size of a variable.
const (
	mostReported = 3000
	mostReasons  = 40
)

// key stands for a registration's ID, which takes about 80 characters.
type key string

func keyOf(id string) key {
	sum := sha256.Sum256([]byte(id))
	return key(base64.RawURLEncoding.EncodeToString(sum[:8]))
}

// verdicts are one node's.
type verdicts map[key]verdict

// group is some instances with the same verdict.
type group struct {
	verdict
	Instances []key `json:"instances"`
}

// record is a node's verdicts as its variable has them.
type record struct {
	Groups []group `json:"groups"`
}

func groupsOf(all verdicts) (groups []group) {
	place := map[verdict]int{}
	for _, k := range slices.Sorted(maps.Keys(all)) {
		v := all[k]
		if _, seen := place[v]; !seen {
			place[v] = len(groups)
			groups = append(groups, group{verdict: v})
		}
		groups[place[v]].Instances = append(groups[place[v]].Instances, k)
	}
	return groups
}

// with returns new verdicts, in which those of the groups are added or replaced.
func (all verdicts) with(groups []group) verdicts {
	next := verdicts{}
	maps.Copy(next, all)
	for _, g := range groups {
		for _, k := range g.Instances {
			next[k] = g.verdict
		}
	}
	return next
}

// holdBack reports whether any of the instances gets no traffic.
func (all verdicts) holdBack() bool {
	for _, v := range all {
		if !v.State.TakesTraffic() {
			return true
		}
	}
	return false
}

// bounded returns as many verdicts as a variable has room for. It drops those that are not ready first, since other
// nodes take an instance that a report does not mention for not ready anyway.
func (all verdicts) bounded() verdicts {
	rank := func(k key) int {
		if all[k].State.TakesTraffic() {
			return 0
		}
		return 1
	}
	keys := slices.SortedFunc(maps.Keys(all), func(a, b key) int { return cmp.Or(rank(a)-rank(b), cmp.Compare(a, b)) })
	kept := verdicts{}
	reasons := map[string]bool{}
	for _, k := range keys[:min(len(keys), mostReported)] {
		v := all[k]
		if !reasons[v.Reason] && len(reasons) == mostReasons {
			v.Reason = ""
		} else {
			reasons[v.Reason] = true
		}
		kept[k] = v
	}
	return kept
}

// change is the journal's item for one write of a record.
type change struct {
	journal.Stamp
	Node string `json:"node"`
	// From is the index of the record to which Set and Gone apply. Without it, the variable has to be read.
	From uint64  `json:"from,omitempty"`
	Set  []group `json:"set,omitempty"`
	Gone []key   `json:"gone,omitempty"`
}

// Key implements journal.Change.
func (c change) Key() journal.Key {
	if !nomad.IsNodeID(c.Node) {
		return journal.Key{}
	}
	return journal.KeyOf(c.Node, uint64(crc32.ChecksumIEEE([]byte(c.Node))))
}

// WithTag implements journal.Change.
func (c change) WithTag(tag uint64) change {
	c.Tag = tag
	return c
}

// withDifference returns the change with what leads to the verdicts after, if the journal has room for that.
func (c change) withDifference(before version, after verdicts) change {
	if before.verdicts == nil {
		return c
	}
	differing := maps.Clone(after)
	maps.DeleteFunc(differing, func(k key, v verdict) bool { return before.verdicts[k] == v })
	full := c
	full.From = before.index
	full.Set = groupsOf(differing)
	for k := range before.verdicts {
		if _, stays := after[k]; !stays {
			full.Gone = append(full.Gone, k)
		}
	}
	if !journal.Fits(full) {
		return c
	}
	return full
}

// applyTo returns the verdicts after the change, if it builds on that version.
func (c change) applyTo(before version) (after verdicts, ok bool) {
	if before.verdicts == nil || c.From != before.index {
		return nil, false
	}
	after = before.verdicts.with(c.Set)
	for _, k := range c.Gone {
		delete(after, k)
	}
	return after, true
}
