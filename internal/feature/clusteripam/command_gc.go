package clusteripam

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/nomad"
)

func (c *commands) gcCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "gc",
		Short: "Release the leases of allocations that ended on this node without a DEL, and finish its offline DELs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return c.each(cmd, func(ctx context.Context, n *Network) error {
				settled, tidyErr := n.Tidy(ctx)
				for _, claim := range settled {
					cmd.Printf("%s: settled the claim of %s\n", n.Network, claim.Holder)
				}
				rows, err := rowsOf(ctx, n)
				for _, lease := range rows {
					if lease.State == nomad.Stopped {
						cmd.Printf("%s: %s is still held by stopped %s; run gc on that node\n", n.Network, lease.Addr, lease.Holder)
					}
				}
				return errors.Join(tidyErr, err)
			})
		},
	}
}
