package inspect

import (
	"context"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
)

// Source is where the commands get their facts: one node's ledger, or the answers of a cluster's agents.
type Source interface {
	// View returns the one that the flags choose.
	View(context.Context, ViewFlags) (View, error)
	// RealmFor returns the containers that a file may be meant for, or nil if they cannot be seen from here.
	RealmFor(ctx context.Context, file string) (*spec.Realm, error)
	// Drops returns what has been denied of late.
	Drops(context.Context) (Drops, error)
	// Flows returns those that were seen under the policy of a network, or under any if that is empty.
	// It fails if there is no such policy.
	Flows(ctx context.Context, network string) (traffic.Record, error)
}

// Commands makes the subcommands of `policy` that change nothing.
type Commands struct {
	*command.Program
	Source Source
}

// All returns them.
func (c Commands) All() []*cobra.Command {
	return []*cobra.Command{c.checkCommand(), c.explainCommand(), c.graphCommand(), c.dropsCommand(), c.suggestCommand()}
}
