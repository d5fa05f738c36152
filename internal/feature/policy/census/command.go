package census

import (
	"log/slog"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/policy"
)

// AgentCommands brings the command through which `doctor` and `policy explain` take a census.
func (f Feature) AgentCommands(p *hostcommand.Program) []*cobra.Command {
	cmd := &cobra.Command{
		Use:    policy.CensusCommand + " [NAMESPACE/JOB...]",
		Short:  "Print what Nomad says of this node's allocations, and of some jobs' elsewhere, as JSON",
		Hidden: true,
		Args:   cobra.ArbitraryArgs,
	}
	p.Named.AddNomadConfig(cmd.Flags())
	p.Named.AddConfigDir(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if err := p.Locate(); err != nil {
			return err
		}
		f.taker.flags = agentsFlags()
		f.taker.environment = fromEnvironment(p.Getenv)
		h := p.NewHost(p.Logger(slog.LevelWarn), p.Where)
		return command.WithStatus(command.PrintJSON(p, f.taker.takeWith(cmd.Context(), h, names)))
	}
	return []*cobra.Command{cmd}
}
