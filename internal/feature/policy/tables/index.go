package tables

import (
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// index is one line of text that says which sets a job belongs in. It is stored with the
// policy, since parsing a large one would take longer than the rest of an ADD.
type index struct {
	text     string
	isolates bool
	// limited names for each direction the set of the jobs that some rule limits.
	limited [2]string
	// entries has for each selector its three fields, the names of its sets, and that of
	// its own set if it names peers.
	entries string
}

// The separators are not printable, as every selector is.
const (
	endOfField = "\x00"
	endOfEntry = "\x01"
)

func indexOf(l *layout) index {
	var selectors []spec.Selector
	sets := map[spec.Selector][]string{}
	for _, g := range l.groups {
		for _, s := range g.selectors {
			if sets[s] == nil {
				selectors = append(selectors, s)
			}
			if !slices.Contains(sets[s], g.set()) {
				sets[s] = append(sets[s], g.set())
			}
		}
	}
	entries := []string{strings.Join([]string{strconv.FormatBool(l.IsolateNamespaces), l.limited[spec.Ingress].set(), l.limited[spec.Egress].set()}, endOfField)}
	asPeer := map[spec.Selector]string{}
	for _, g := range l.peers {
		asPeer[g.selectors[0]] = g.set()
	}
	for _, s := range selectors {
		entries = append(entries, strings.Join([]string{s.Namespace, s.Job, s.Group, strings.Join(sets[s], " "), asPeer[s]}, endOfField))
	}
	return readIndex(strings.Join(entries, endOfEntry))
}

func readIndex(text string) index {
	head, entries, _ := strings.Cut(text, endOfEntry)
	return index{text, nextField(&head) == "true", [2]string{nextField(&head), nextField(&head)}, entries}
}

func nextField(text *string) (field string) {
	field, *text, _ = strings.Cut(*text, endOfField)
	return field
}

// setsOf returns the sets of a container on this node, and asPeer those of one on another.
func (x index) setsOf(job model.Job) (sets, asPeer []string) {
	for entry := range strings.SplitSeq(x.entries, endOfEntry) {
		if s := (spec.Selector{Namespace: nextField(&entry), Job: nextField(&entry), Group: nextField(&entry)}); s.Matches(job) {
			sets = append(sets, strings.Fields(nextField(&entry))...)
			asPeer = append(asPeer, strings.Fields(entry)...)
		}
	}
	slices.Sort(sets)
	return slices.Compact(sets), asPeer
}

// multicastSet names the set of the veths that nothing limits in a direction.
func (x index) multicastSet(d spec.Direction) string {
	return "open_" + d.String() + "_" + shortHash(x.limited[d]+strconv.FormatBool(x.isolates))
}
