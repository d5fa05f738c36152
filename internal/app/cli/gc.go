package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/nomad/conflist"
)

func (a *app) gcCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove what provably dead containers left behind",
		Long: `Remove the records, leases and rules of containers whose network namespace is gone.
That includes what stock plugins left, for the conflists in the configuration
directories and for Nomad's built-in network. In doubt, a thing stays.`,
		Example: "  nomad-bridge-cni gc --dry-run",
		Args:    cobra.NoArgs,
	}
	dryRun := cmd.Flags().BoolP("dry-run", "n", false, "say what would be removed, and change nothing")
	cmd.RunE = a.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		files, err := a.Conflists()
		if err != nil {
			return err
		}
		found, err := heal.CollectHost(ctx, h, conflist.Leased(files), *dryRun)
		table := command.NewTable("KIND", "NETWORK", "CONTAINER", "ADDRESSES")
		for i, left := range found {
			found[i].Addrs = command.ListOf(left.Addrs)
			table.Add(string(left.Kind), left.Network, left.ContainerID, command.CommaList(left.Addrs))
		}
		if a.JSON {
			return errors.Join(err, command.PrintJSON(a.Program, struct {
				DryRun    bool            `json:"dryRun"`
				Leftovers []heal.Leftover `json:"leftovers"`
				Errors    []string        `json:"errors"`
			}{*dryRun, command.ListOf(found), command.Messages(err)}))
		}
		return a.printWork(table, wording{"remove", "Removed", "leftover"}, *dryRun, err)
	})
	return cmd
}
