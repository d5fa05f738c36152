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
	audits   bool
	// limited names for each direction the set of the jobs that some rule limits.
	limited [2]string
	// entries has for each selector its three fields, and the names of its sets.
	entries string
}

// No selector can hold these separators, since selectors are printable.
const (
	endOfField = "\x00"
	endOfEntry = "\x01"
)

// auditField ends the first entry of a policy in audit mode.
const auditField = "audit"

func indexOf(l *layout) index {
	var selectors []spec.Selector
	sets := map[spec.Selector][]string{}
	for _, g := range l.groups {
		for _, s := range g.selectors {
			if sets[s] == nil {
				selectors = append(selectors, s)
			}
			if !slices.Contains(sets[s], g.set) {
				sets[s] = append(sets[s], g.set)
			}
		}
	}
	head := []string{strconv.FormatBool(l.IsolateNamespaces), l.limited[spec.Ingress].set, l.limited[spec.Egress].set}
	if l.Audit {
		head = append(head, auditField)
	}
	entries := []string{strings.Join(head, endOfField)}
	for _, s := range selectors {
		fields := []string{s.Namespace, s.Job, s.Group, strings.Join(sets[s], " ")}
		entries = append(entries, strings.Join(fields, endOfField))
	}
	return readIndex(strings.Join(entries, endOfEntry))
}

func readIndex(text string) index {
	head, entries, _ := strings.Cut(text, endOfEntry)
	fields := fieldReader{head}
	x := index{text: text, entries: entries}
	x.isolates = fields.next() == "true"
	x.limited[spec.Ingress] = fields.next()
	x.limited[spec.Egress] = fields.next()
	x.audits = fields.next() == auditField
	return x
}

// indexFor returns a realm's index, and makes one if the realm has none.
func indexFor(realm spec.Realm) index {
	if realm.Index == "" {
		realm.Index, _ = Index(realm.File, realm.Text) // Building the design reports any error.
	}
	return readIndex(realm.Index)
}

// Audits reports whether a realm's policy is in audit mode. It parses the policy only if the realm
// has no Index.
func Audits(realm spec.Realm) bool { return indexFor(realm).audits }

// fieldReader takes an entry apart without allocating, since every ADD reads all entries.
type fieldReader struct{ rest string }

func (r *fieldReader) next() (field string) {
	field, r.rest, _ = strings.Cut(r.rest, endOfField)
	return field
}

// setsOf returns the sets that the containers of a job belong in.
func (x index) setsOf(job model.Job) (sets []string) {
	for entry := range strings.SplitSeq(x.entries, endOfEntry) {
		fields := fieldReader{entry}
		var s spec.Selector
		s.Namespace = fields.next()
		s.Job = fields.next()
		s.Group = fields.next()
		if s.Matches(job) {
			sets = append(sets, strings.Fields(fields.next())...)
		}
	}
	slices.Sort(sets)
	return slices.Compact(sets)
}

// multicastSet names the set of the veths that nothing limits in a direction.
func (x index) multicastSet(d spec.Direction) string {
	return "open_" + d.String() + "_" + shortHash(x.limited[d]+strconv.FormatBool(x.isolates))
}
