package clusteripam

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/nomad"
)

func (c *commands) gcCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "gc",
		Short: "Write back this node's lost leases, release those of allocations that ended without a DEL, and finish offline DELs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return c.each(cmd, func(ctx context.Context, n *Network) error {
				tidyErr := collect(ctx, cmd, n)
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

// collect reviews and tidies the node's own claims, if it has ever had any, and prints what has changed.
func collect(ctx context.Context, cmd *cobra.Command, n *Network) error {
	if !n.Config.Journal.exists() {
		return nil
	}
	var settled []*pool.Claim
	changes, err := n.reviewAll(ctx, func() (err error) {
		settled, err = n.Tidy(ctx)
		return err
	})
	for _, change := range changes {
		cmd.Printf("%s: %s\n", n.Network, change)
	}
	for _, claim := range settled {
		cmd.Printf("%s: settled the claim of %s\n", n.Network, claim.Holder)
	}
	return err
}
