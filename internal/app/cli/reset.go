package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model"
)

func (a *app) resetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reset",
		Short: "Remove this plugin's links, rules and settings from a host with no containers",
		Long: `Remove the bridges, host-side links, rules, firewalld settings and sysctls that this
plugin has made. It changes nothing while a container is attached, or might be.
What other programs or the operator have made stays.`,
		Example: "  nomad-bridge-cni reset --dry-run",
		Args:    cobra.NoArgs,
	}
	dryRun := cmd.Flags().BoolP("dry-run", "n", false, "say what would be removed, and change nothing")
	cmd.RunE = a.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		cleared, err := heal.Reset(ctx, h, *dryRun)
		if a.JSON {
			return errors.Join(err, command.PrintJSON(a.Program, struct {
				DryRun  bool          `json:"dryRun"`
				Changes []model.Drift `json:"changes"`
				Kept    []string      `json:"kept"`
				Errors  []string      `json:"errors"`
			}{*dryRun, command.ListOf(cleared.Changes), command.ListOf(cleared.Kept), command.Messages(err)}))
		}
		for _, kept := range cleared.Kept {
			a.Notef("leaving %s", kept)
		}
		return a.printWork(driftTable("KIND", cleared.Changes), wording{"remove", "Removed", "thing"}, *dryRun, err)
	})
	return cmd
}
