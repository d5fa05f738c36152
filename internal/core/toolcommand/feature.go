package toolcommand

import (
	"context"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// Commander is a feature of nomad-bridge. The interfaces below are optional.
type Commander interface {
	ToolCommands(*Program) []*cobra.Command
}

// RecordKeeper is a feature that keeps a variable for each of its nodes, and so knows who should answer.
type RecordKeeper interface {
	// Records returns their paths.
	Records(ctx context.Context, store nomad.Store) ([]string, error)
	// Identify is inquiry.Record's, for one of those.
	Identify(ctx context.Context, store nomad.Store, record string) (*inquiry.Expected, error)
}

// Input is a file of the operator's, as it is in force on a node.
type Input struct {
	Network string `json:"network"`
	File    string `json:"file"`
	// Variable is the one that the agent keeps the file equal to, if any.
	Variable string `json:"variable,omitempty"`
	// Revision stands for the text, and is empty while none is in force.
	Revision string `json:"revision"`
	Mode     string `json:"mode,omitempty"`
}

// InputKeeper is a feature whose Inputs may come from variables.
type InputKeeper interface {
	// RevisionIn returns that of the text in a variable, or "" if it has none.
	RevisionIn(ctx context.Context, store nomad.Store, variable string) (string, error)
}
