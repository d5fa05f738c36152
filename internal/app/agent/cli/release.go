package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

func releaseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release NODE",
		Short: "Free the subnets of a node that is gone",
		Long: `Let other nodes claim a node's subnets, and have them all drop their routes to it. Only
you can know that it runs no containers any more. A node whose agent answers is refused.

` + nodeUsage,
		Example: "  nomad-bridge-agent release client7\n  nomad-bridge-agent release 10.64.7.0/24",
		Args:    cobra.ExactArgs(1),
	}
	chosen := networkFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		where, err := chosen.locate(cmd)
		if err != nil {
			return err
		}
		err = where.RequireConflistDirs()
		if err != nil {
			return fmt.Errorf("%w; correct that, or give --config-dir", err)
		}
		found := false
		err = chosen.each(cmd.Context(), where, func(ctx context.Context, v view) error {
			named := slices.DeleteFunc(v.nodes(), func(n model.Node) bool { return !isNamed(n, args[0]) })
			if v.err != nil || len(named) == 0 {
				return v.err
			}
			if found = true; slices.ContainsFunc(named, func(n model.Node) bool { return n.ID != named[0].ID }) {
				return fmt.Errorf("%d nodes are named %q; give the subnet that `nodes` shows instead", len(named), args[0])
			}
			if err := v.release(ctx, named); err != nil {
				return err
			}
			for _, n := range named {
				cmd.Printf("%s: released %v of node %q\n", v.Network, n.Subnets, n.Name)
			}
			return nil
		})
		if err == nil && !found {
			return failure(noSuchNode(args[0]))
		}
		return err
	}
	return cmd
}

// release takes the claims of one node.
func (v view) release(ctx context.Context, claims []model.Node) error {
	if silent, err := v.Call(ctx, claims); err != nil {
		return err
	} else if len(silent) < len(claims) {
		return fmt.Errorf("the agent of node %q answers, and would claim its subnet again; drain the node and stop the agent first", claims[0].Name)
	}
	// This node must stop using them before any other can start to.
	if v.stored != nil && slices.ContainsFunc(claims, func(n model.Node) bool { return n.ID == v.id && slices.Equal(n.Subnets, v.stored.Self.Subnets) }) {
		if err := leave(ctx, v.Network); err != nil {
			return err
		}
	}
	for _, n := range claims {
		if err := v.Release(ctx, n); err != nil {
			return err
		}
	}
	return nil
}

func leave(ctx context.Context, network string) error {
	h := reconcile.NewHost(config.DefaultOptions, slog.New(slog.DiscardHandler), os.Environ(), io.Discard)
	contents, err := h.Contents()
	if err = errors.Join(err, h.Store.Create()); err != nil {
		return err
	}
	if contents.Uses(network) {
		return errors.New("containers of this node still use the subnet; drain the node first")
	}
	_, err = h.Update(ctx, reconcile.Edit{Mesh: &model.Mesh{Membership: model.Membership{Network: network}}})
	return err
}
