package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/member"
	"nomad-bridge-cni/internal/model"
)

func nodesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nodes [NODE...]",
		Short: "List the nodes of the cluster networks",
		Long: `List each node, or those named, with its subnets, its address and the path to it from here.
If the servers do not answer, list the nodes that this one knows. It exits 1 if there is a problem.

` + nodeUsage,
		Example: "  nomad-bridge-agent nodes\n  nomad-bridge-agent nodes --ask client7",
	}
	chosen := networkFlags(cmd)
	ask := cmd.Flags().Bool("ask", false, "also ask through the servers whose agents run")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		where, err := chosen.locate(cmd)
		if err != nil {
			return err
		}
		var listings []cluster.Listing
		err = chosen.each(cmd.Context(), where, func(ctx context.Context, v view) error {
			listings = append(listings, v.listing(ctx, names, *ask))
			return nil
		})
		if err != nil {
			return err
		}
		if *asJSON {
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(listings)
		} else {
			err = printListings(cmd.OutOrStdout(), listings, *ask)
		}
		for _, l := range listings {
			for _, p := range l.Problems {
				err = errors.Join(err, fmt.Errorf("network %s: %w", l.Network, p))
			}
		}
		if len(names) > 0 && !slices.ContainsFunc(listings, func(l cluster.Listing) bool { return len(l.Nodes) > 0 }) {
			err = errors.Join(err, noSuchNode(names[0]))
		}
		return failure(err)
	}
	return cmd
}

func (v view) listing(ctx context.Context, names []string, ask bool) cluster.Listing {
	l := cluster.Listing{Network: v.Network, Nodes: []cluster.ListedNode{}, Problems: []cluster.Problem{}}
	nodes := slices.DeleteFunc(v.nodes(), func(n model.Node) bool {
		return len(names) > 0 && !slices.ContainsFunc(names, func(name string) bool { return isNamed(n, name) })
	})
	var silent []model.Node
	err := v.err
	if ask && err == nil {
		silent, err = v.Call(ctx, nodes)
	}
	for _, n := range nodes {
		row := cluster.ListedNode{Node: n, Self: n.ID == v.id, Paths: map[netip.Prefix]model.Path{}}
		for _, subnet := range n.Subnets {
			if v.stored != nil && !row.Self {
				row.Paths[subnet] = v.stored.PathTo(n, model.FamilyOf(subnet.Addr()))
			}
		}
		if ask && err == nil {
			if row.Agent = cluster.AgentAnswers; slices.ContainsFunc(silent, func(o model.Node) bool { return o.Subnets[0] == n.Subnets[0] }) {
				row.Agent = cluster.AgentSilent
			}
		}
		l.Nodes = append(l.Nodes, row)
	}
	if l.Problems = append(l.Problems, v.Problems()...); err != nil {
		l.Problems = append(l.Problems, member.ProblemOf(err))
	}
	if status, _ := cluster.ReadStatus(v.Network); status != nil && duty.AgentRuns() {
		for _, p := range status.Problems {
			if !slices.ContainsFunc(l.Problems, p.Repeats) {
				l.Problems = append(l.Problems, p)
			}
		}
	}
	return l
}

func printListings(out io.Writer, listings []cluster.Listing, ask bool) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	line := func(agent string, cells ...string) {
		if ask {
			cells = append(cells, cmp.Or(agent, "unknown"))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	line("AGENT", "NETWORK", "NODE", "ID", "SUBNET", "ADDRESS", "PATH")
	for _, l := range listings {
		for _, n := range l.Nodes {
			for _, subnet := range n.Subnets {
				path, addr := cmp.Or(string(n.Paths[subnet]), "-"), n.Addrs[0]
				if n.Self {
					path = "this node"
				} else if n.Paths[subnet] == model.Direct {
					addr = n.Addr(model.FamilyOf(subnet.Addr()))
				}
				line(string(n.Agent), l.Network, model.Printable(n.Name), model.Printable(fmt.Sprintf("%.8s", n.ID)), subnet.String(), addr.Addr().String(), path)
			}
		}
	}
	return table.Flush()
}
