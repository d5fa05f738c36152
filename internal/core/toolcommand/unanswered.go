package toolcommand

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// NoteUnanswered adds nodes to those that the command names at its end.
func (p *Program) NoteUnanswered(nodes ...inquiry.Unanswered) {
	p.unanswered = append(p.unanswered, nodes...)
	slices.SortFunc(p.unanswered, inquiry.Unanswered.Compare)
	p.unanswered = slices.Compact(p.unanswered)
}

// Unanswered returns the nodes that have failed to answer a question so far.
func (p *Program) Unanswered() []inquiry.Unanswered { return p.unanswered }

// NameUnanswered writes them to standard error, with a line for each reason.
func (p *Program) NameUnanswered() {
	names := map[string][]string{}
	for _, u := range p.unanswered {
		names[u.Reason] = append(names[u.Reason], u.Name)
	}
	for _, reason := range slices.Sorted(maps.Keys(names)) {
		p.Notef("incomplete: %s (%s): %s", command.Count(len(names[reason]), "node"), strings.Join(names[reason], ", "), reason)
	}
}

// addUnanswered gives a JSON object the member "unanswered".
func (p *Program) addUnanswered(object []byte) ([]byte, error) {
	members, isObject := bytes.CutSuffix(object, []byte("\n}\n"))
	if !isObject {
		return object, nil
	}
	list, err := json.MarshalIndent(command.ListOf(p.unanswered), "  ", "  ")
	return fmt.Appendf(members, ",\n  \"unanswered\": %s\n}\n", list), err
}
