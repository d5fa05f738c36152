package iptables

import (
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// script is the input of iptables-restore --noflush, which applies each table's
// part atomically, with the reasons for it.
type script struct {
	firewall.Report
	// shared are chains to create first, which other programs may be creating too.
	shared []Chain
	tables map[string]*tableScript
}

// tableScript keeps the order that references between chains require.
type tableScript struct{ declarations, edits, removals []string }

func (s *script) table(c Chain) *tableScript {
	if s.tables == nil {
		s.tables = map[string]*tableScript{}
	}
	if s.tables[c.Table] == nil {
		s.tables[c.Table] = &tableScript{}
	}
	return s.tables[c.Table]
}

// replace creates c or empties it, so it is only for chains that we own.
func (s *script) replace(c Chain, rules []string) {
	t := s.table(c)
	t.declarations = append(t.declarations, ":"+c.Name+" - [0:0]")
	for _, spec := range rules {
		s.edit("-A", c, spec)
	}
}

// edit appends (-A), inserts (-I) or deletes (-D) a rule. Rules are named by
// content, never by number, because other programs may move them meanwhile.
func (s *script) edit(op string, c Chain, spec string) {
	t := s.table(c)
	t.edits = append(t.edits, op+" "+c.Name+" "+spec)
}

// remove deletes c and the jumps to it from the given parents.
func (s *script) remove(have Listing, c Chain, parents ...string) {
	for _, name := range parents {
		parent := Chain{c.Table, name}
		for _, spec := range have[parent].Rules {
			if target(spec) == c.Name {
				s.edit("-D", parent, spec)
			}
		}
	}
	s.replace(c, nil)
	t := s.table(c)
	// The chain is empty by then, and deleting a rule that is not there fails.
	t.edits = slices.DeleteFunc(t.edits, func(line string) bool { return strings.HasPrefix(line, "-D "+c.Name+" ") })
	t.removals = append(t.removals, "-X "+c.Name)
}

// ensure leaves exactly one copy of a rule that all containers depend on. A new one
// goes first in the chain, or last.
func (s *script) ensure(have Listing, c Chain, spec string, first bool) {
	copies, what := have.count(c, spec), "rule in "+c.String()+": "+spec
	switch {
	case copies > 1:
		s.Note(model.Duplicated, what)
	case copies == 0:
		s.Note(model.Missing, what)
		s.Flushed = true
		if first {
			s.edit("-I", c, spec)
		} else {
			s.edit("-A", c, spec)
		}
	}
	for ; copies > 1; copies-- {
		s.edit("-D", c, spec)
	}
}

func (s *script) String() string {
	var lines []string
	// nat goes before mangle, whose chain shows that the nat chains are ours to remove.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(s.tables))) {
		t := s.tables[name]
		lines = slices.Concat(lines, []string{"*" + name}, t.declarations, t.edits, t.removals, []string{"COMMIT", ""})
	}
	return strings.Join(lines, "\n")
}

func (s *script) removes(c Chain) bool {
	t := s.tables[c.Table]
	return t != nil && slices.Contains(t.removals, "-X "+c.Name)
}
