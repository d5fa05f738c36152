package inspect

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// WarningsOf returns the parts of a realm's policy that have no effect on what runs now.
func WarningsOf(d *spec.Evaluator) []*spec.Error {
	where := "on this node"
	switch {
	case d.Unseen() != "":
		where = "that this node knows of"
	case len(d.Remote) > 0:
		where = "in the cluster"
	}
	return slices.Concat(d.Warnings(d.Text), d.Unresolved(), d.Unmatched(d.Text, d.Running(), where))
}

// Warning is one of those, as a command prints it.
type Warning struct {
	File string `json:"file"`
	*spec.Error
}

// WarningsIn returns the warnings of all the realms. It is never nil, so that JSON has a list.
func WarningsIn(realms ...*spec.Evaluator) []Warning {
	warnings := []Warning{}
	for _, d := range realms {
		for _, e := range WarningsOf(d) {
			warnings = append(warnings, Warning{d.File, e})
		}
	}
	return warnings
}

// Warn writes to standard error, so that the command's output can still be piped.
func (c Commands) Warn(warnings []Warning) {
	for _, w := range warnings {
		fmt.Fprintln(c.Stderr, located(w.File, w.Error, "warning: "))
	}
}

// located writes a message as compilers do.
func located(file string, e *spec.Error, kind string) string {
	return model.Printable(fmt.Sprintf("%s:%d:%d: %s%s", file, e.Line, e.Column, kind, e.Message))
}
