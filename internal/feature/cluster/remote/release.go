package remote

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

func (c *commands) releaseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release NODE",
		Short: "Free the subnets of a node that is gone",
		Long: `Let other nodes claim a node's subnets, and have them all drop their routes to it. Only
you can know that it runs no containers any more. A node whose agent answers is refused.

` + topology.NodeUsage,
		Example: "  nomad-bridge release client7\n  nomad-bridge release 10.64.7.0/24",
		Args:    cobra.ExactArgs(1),
	}
	c.addNetworkFlag(cmd)
	cmd.RunE = c.Run(func(ctx context.Context, args []string) error { return c.releaseNode(ctx, args[0]) })
	return cmd
}

// released is a claim that has been given up.
type released struct {
	Network string         `json:"network"`
	Node    string         `json:"node"`
	Subnets []netip.Prefix `json:"subnets"`
}

// releaseNode frees the subnets of the node of that name, in every chosen network that has one.
func (c *commands) releaseNode(ctx context.Context, name string) error {
	directories, err := c.directories(ctx)
	var all []released
	for _, d := range directories {
		done, failure := release(ctx, d, name)
		all = append(all, done...)
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("network %s: %w", d.Network, failure))
		}
	}
	switch {
	case len(all) > 0:
		return errors.Join(err, c.printReleased(all))
	case err != nil:
		return err
	}
	return topology.NoSuchNode(name)
}

func release(ctx context.Context, d *registry.Directory, name string) (done []released, err error) {
	claims, err := d.ReleasableClaims(ctx, name)
	for _, n := range claims {
		if err := d.Release(ctx, n); err != nil {
			return done, err
		}
		done = append(done, released{d.Network, n.Name, n.Subnets})
	}
	return done, err
}

func (c *commands) printReleased(all []released) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Released []released `json:"released"`
		}{all})
	}
	var lines []string
	for _, r := range all {
		lines = append(lines, fmt.Sprintf("%s: released %v of node %q", r.Network, r.Subnets, r.Node))
	}
	return c.Println(lines...)
}
