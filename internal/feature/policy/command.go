package policy

import (
	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/policy/inspect"
)

// commands is one run of `policy` on a node. It is also the inspect.Source of that node.
type commands struct{ *hostcommand.Program }

// PluginCommands brings `policy` and `flows`.
func (Feature) PluginCommands(p *hostcommand.Program) []*cobra.Command {
	c := commands{p}
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Check, apply and explain the network policy between jobs",
		Example: "  nomad-bridge-cni policy explain prod/api prod/db 5432/tcp",
		Args:    cobra.NoArgs,
		RunE:    c.Refuse("policy: name a command: check, apply, explain, graph, drops or suggest"),
	}
	cmd.AddCommand(c.applyCommand())
	cmd.AddCommand(c.inspector().All()...)
	return []*cobra.Command{cmd, c.inspector().FlowsCommand()}
}

func (c commands) inspector() inspect.Commands {
	return inspect.Commands{Program: &c.Program.Program, Source: c}
}
