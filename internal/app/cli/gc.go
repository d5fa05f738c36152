package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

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
	cmd.RunE = a.onHost(func(ctx context.Context, h *reconcile.Host) error {
		files, err := a.conflists()
		if err != nil {
			return err
		}
		found, err := heal.CollectHost(ctx, h, conflist.Leased(files), *dryRun)
		rows := make([]row, len(found))
		for i, left := range found {
			found[i].Addrs = listOf(left.Addrs)
			rows[i].cells = []string{string(left.Kind), left.Network, left.ContainerID, commaList(left.Addrs)}
		}
		if a.json {
			return errors.Join(err, printJSON(a, struct {
				DryRun    bool            `json:"dryRun"`
				Leftovers []heal.Leftover `json:"leftovers"`
				Errors    []string        `json:"errors"`
			}{*dryRun, listOf(found), messages(err)}))
		}
		return a.printWork([]string{"KIND", "NETWORK", "CONTAINER", "ADDRESSES"}, rows, work{"remove", "Removed", "leftover"}, *dryRun, err)
	})
	return cmd
}
