package policy

import (
	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
)

// commands is one run of `policy`.
type commands struct{ *command.Program }

// PluginCommands brings `policy`.
func (Feature) PluginCommands(p *command.Program) []*cobra.Command {
	c := commands{p}
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Check, apply and explain the network policy between jobs",
		Example: "  nomad-bridge-cni policy explain prod/api prod/db 5432/tcp",
		Args:    cobra.NoArgs,
		RunE:    c.Refuse("policy: name a command: check, apply, explain, graph or drops"),
	}
	cmd.AddCommand(c.checkCommand(), c.applyCommand(), c.explainCommand(), c.graphCommand(), c.dropsCommand())
	return []*cobra.Command{cmd}
}
