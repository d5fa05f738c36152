package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

func (c *commands) nodesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nodes [NODE...]",
		Short: "List the nodes of the cluster networks",
		Long: `List each node, or those named, with its subnets, its address and the path to it from here.
If the servers do not answer, list the nodes that this one knows. It exits 1 if there is a problem.

` + topology.NodeUsage,
		Example: "  nomad-bridge-agent nodes\n  nomad-bridge-agent nodes --ask client7",
	}
	c.addNetworkFlags(cmd)
	ask := cmd.Flags().Bool("ask", false, "also ask through the servers whose agents run")
	cmd.Flags().BoolVar(&c.JSON, "json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		return command.WithStatus(c.listNodes(cmd.Context(), names, *ask))
	}
	return cmd
}

// listNodes prints the nodes, and returns the networks' problems as its error.
func (c *commands) listNodes(ctx context.Context, names []string, ask bool) error {
	if err := c.locate(); err != nil {
		return err
	}
	var listings []cluster.Listing
	err := c.each(ctx, func(ctx context.Context, v view) error {
		listings = append(listings, v.listing(ctx, names, ask))
		return nil
	})
	if err != nil {
		return err
	}
	if c.JSON {
		err = command.PrintJSONLine(c.Program, listings)
	} else {
		err = c.PrintTable(nodeTable(listings, ask))
	}
	listed := 0
	for _, l := range listings {
		listed += len(l.Nodes)
		for _, p := range l.Problems {
			err = errors.Join(err, fmt.Errorf("network %s: %w", l.Network, p))
		}
	}
	if len(names) > 0 && listed == 0 {
		err = errors.Join(err, topology.NoSuchNode(names[0]))
	}
	return err
}

// listing has the named nodes, or all if there are no names. With ask, it holds a roll call.
func (v view) listing(ctx context.Context, names []string, ask bool) cluster.Listing {
	nodes := v.Nodes()
	if len(names) > 0 {
		nodes = slices.DeleteFunc(nodes, func(n topology.Node) bool { return !n.IsNamed(names...) })
	}
	var silent []topology.Node
	err := v.err
	if ask && err == nil {
		silent, err = v.Call(ctx, nodes)
	}
	l := cluster.Listing{Network: v.Network, Nodes: []cluster.ListedNode{}, Problems: v.problems(err)}
	for _, n := range nodes {
		listed := v.describe(n)
		if ask && err == nil {
			listed.Agent = answerOf(n, silent)
		}
		l.Nodes = append(l.Nodes, listed)
	}
	return l
}

func (v view) describe(n topology.Node) cluster.ListedNode {
	listed := cluster.ListedNode{Node: n, Self: n.ID == v.id, Paths: map[netip.Prefix]overlay.Path{}}
	if v.stored == nil || listed.Self {
		return listed
	}
	for _, subnet := range n.Subnets {
		listed.Paths[subnet] = overlay.PathTo(v.stored.Membership, n, subnet)
	}
	return listed
}

func answerOf(n topology.Node, silent []topology.Node) cluster.Answer {
	if slices.ContainsFunc(silent, func(o topology.Node) bool { return o.Subnets[0] == n.Subnets[0] }) {
		return cluster.AgentSilent
	}
	return cluster.AgentAnswers
}

// problems returns those of the variables, the command's own err, and those that a running agent adds.
func (v view) problems(err error) []topology.Problem {
	problems := command.ListOf(v.Problems())
	if err != nil {
		problems = append(problems, problemOf(err))
	}
	status, _ := cluster.ReadStatus(v.Network) // doctor reports a damaged one
	if status == nil || !duty.AgentRuns() {
		return problems
	}
	for _, p := range status.Problems {
		if !slices.ContainsFunc(problems, p.Repeats) {
			problems = append(problems, p)
		}
	}
	return problems
}

// nodeTable has a row for each subnet of each node.
func nodeTable(listings []cluster.Listing, ask bool) *command.Table {
	header := []string{"NETWORK", "NODE", "ID", "SUBNET", "ADDRESS", "PATH"}
	if ask {
		header = append(header, "AGENT")
	}
	table := command.NewTable(header...)
	for _, l := range listings {
		for _, n := range l.Nodes {
			for _, subnet := range n.Subnets {
				addr, path := wayTo(n, subnet)
				cells := []string{l.Network, n.Name, fmt.Sprintf("%.8s", n.ID), subnet.String(), addr.String(), path}
				if ask {
					cells = append(cells, cmp.Or(string(n.Agent), "unknown"))
				}
				table.Add(cells...)
			}
		}
	}
	return table
}

// wayTo returns the node's address that packets for one of its subnets are sent to, and their path.
func wayTo(n cluster.ListedNode, subnet netip.Prefix) (addr netip.Addr, path string) {
	switch {
	case n.Self:
		return n.Addrs[0].Addr(), "this node"
	case n.Paths[subnet] == overlay.Direct:
		return n.Addr(model.FamilyOf(subnet.Addr())).Addr(), string(overlay.Direct)
	}
	return n.Addrs[0].Addr(), string(n.Paths[subnet])
}
