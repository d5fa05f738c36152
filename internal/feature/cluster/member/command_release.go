package member

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

func (c *commands) releaseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release NODE",
		Short: "Free the subnets of a node that is gone",
		Long: `Let other nodes claim a node's subnets, and have them all drop their routes to it. Only
you can know that it runs no containers any more. A node whose agent answers is refused.

` + topology.NodeUsage,
		Example: "  nomad-bridge-agent release client7\n  nomad-bridge-agent release 10.64.7.0/24",
		Args:    cobra.ExactArgs(1),
	}
	c.addNetworkFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return command.WithStatus(c.releaseNode(cmd.Context(), args[0]))
	}
	return cmd
}

// releaseNode frees the subnets of the node of that name, in every chosen network that has one.
func (c *commands) releaseNode(ctx context.Context, name string) error {
	if err := c.locate(); err != nil {
		return err
	}
	if err := c.RequireConflistDirs(); err != nil {
		return err
	}
	found := false
	err := c.each(ctx, func(ctx context.Context, v view) error {
		if v.err != nil {
			return v.err
		}
		claims, err := v.ReleasableClaims(ctx, name)
		if len(claims) == 0 {
			return err
		}
		found = true
		return c.release(ctx, v, claims)
	})
	if err == nil && !found {
		return topology.NoSuchNode(name)
	}
	return err
}

// release frees the claims of one node.
func (c *commands) release(ctx context.Context, v view, claims []topology.Node) error {
	// This node must stop using its subnets before any other can start to.
	if slices.ContainsFunc(claims, v.usedHere) {
		if err := leave(ctx, c.NewHost(slog.New(slog.DiscardHandler), c.Where), v.Network); err != nil {
			return err
		}
	}
	for _, n := range claims {
		if err := v.Release(ctx, n); err != nil {
			return err
		}
	}
	for _, n := range claims {
		fmt.Fprintf(c.Stdout, "%s: released %v of node %q\n", v.Network, n.Subnets, n.Name)
	}
	return nil
}

// usedHere reports whether a claim is the one that this node's ledger has.
func (v view) usedHere(claim topology.Node) bool {
	return v.stored != nil && claim.ID == v.id && slices.Equal(claim.Subnets, v.stored.Self.Subnets)
}

// leave takes a network's membership out of the ledger and the kernel.
func leave(ctx context.Context, h *reconcile.Host, network string) error {
	contents, err := h.Contents()
	if err := errors.Join(err, h.Store.Create()); err != nil {
		return err
	}
	if contents.Uses(network) {
		return errors.New("containers of this node still use the subnet; drain the node first")
	}
	_, err = h.Update(ctx, cluster.PutMesh{Mesh: topology.Mesh{Membership: topology.Membership{Network: network}}})
	return err
}
