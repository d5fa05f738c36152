package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/clusteripam"
)

func (o *options) gc() *cobra.Command {
	return &cobra.Command{
		Use:   "gc",
		Short: "Release the leases of stopped allocations, and finish this node's offline DELs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.each(cmd, func(ctx context.Context, n *clusteripam.Network) error {
				settled, tidyErr := n.Tidy(ctx)
				for _, claim := range settled {
					cmd.Printf("%s: settled the claim of %s\n", n.Network, claim.Holder)
				}
				released, err := n.Collect(ctx)
				for _, entry := range released {
					cmd.Printf("%s: released %s from stopped %s\n", n.Network, entry.Addr, entry.Holder)
				}
				return errors.Join(tidyErr, err)
			})
		},
	}
}
