package iptables

import (
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// script is the input of iptables-restore --noflush, which applies each table's
// part atomically, with the reasons for it.
type script struct {
	firewall.Findings
	// shared are chains to create first, which other programs may be creating too.
	shared []Chain
	tables map[string]*tableScript
	// hidden are chains of the nat table to delete by netlink, since iptables cannot read it.
	hidden []string
}

// tableScript keeps the order that references between chains require.
type tableScript struct{ declarations, edits, removals []string }

// attribute starts each difference with the name of the program, which tells the family.
func (s *script) attribute(program string) {
	for i, drift := range s.Drift {
		s.Drift[i].What = program + " " + drift.What
	}
}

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
		for _, spec := range have[parent].sketched() {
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
	copies := have.count(c, spec)
	what := "rule in " + c.String() + ": " + spec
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

// insert puts a rule at an index of a chain, which has length rules by then. Only a number
// can name such a place. If other programs move rules meanwhile, the next comparison mends it.
func (s *script) insert(c Chain, index, length int, spec string) {
	if index == length {
		s.edit("-A", c, spec)
	} else {
		s.edit("-I", c, strconv.Itoa(index+1)+" "+spec)
	}
}

// preview returns a chain's rules as the edits so far will leave them.
func (s *script) preview(have Listing, c Chain) []string {
	rules := slices.Clone(have[c].sketched())
	if s.tables[c.Table] == nil {
		return rules
	}
	for _, line := range s.tables[c.Table].edits {
		op, rest, _ := strings.Cut(line, " ")
		spec, concerned := strings.CutPrefix(rest, c.Name+" ")
		if !concerned {
			continue
		}
		switch op {
		case "-A":
			rules = append(rules, spec)
		case "-D":
			if at := slices.Index(rules, spec); at >= 0 {
				rules = slices.Delete(rules, at, at+1)
			}
		case "-I":
			first, numbered, _ := strings.Cut(spec, " ")
			if number, err := strconv.Atoi(first); err == nil {
				rules = slices.Insert(rules, number-1, numbered)
			} else {
				rules = slices.Insert(rules, 0, spec)
			}
		}
	}
	return rules
}

func (s *script) String() string {
	// Each table is a commit of its own, so what closes goes before nat, which opens ports.
	order := []string{"filter", "mangle", "nat"}
	if s.removes(guardChain) {
		// That chain shows that the nat chains are ours to remove, so it must outlast them.
		order = []string{"nat", "mangle", "filter"}
	}
	var lines []string
	for _, name := range order {
		if t := s.tables[name]; t != nil {
			lines = slices.Concat(lines, []string{"*" + name}, t.declarations, t.edits, t.removals, []string{"COMMIT", ""})
		}
	}
	return strings.Join(lines, "\n")
}

func (s *script) removes(c Chain) bool {
	t := s.tables[c.Table]
	return t != nil && slices.Contains(t.removals, "-X "+c.Name)
}
