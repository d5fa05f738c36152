package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// PresenceQuestion only finds out whose agents run.
var PresenceQuestion = inquiry.Question[struct{}]{Topic: "presence"}

func (c *commands) nodesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nodes [NODE...]",
		Short: "List the nodes of the cluster networks",
		Long: `List each node, or those named, with its subnets, its address and its release. It exits 1
if there is a problem.

` + topology.NodeUsage,
		Example: "  nomad-bridge nodes\n  nomad-bridge nodes --ask client7",
	}
	c.addNetworkFlag(cmd)
	ask := cmd.Flags().Bool("ask", false, "also ask whose agents run")
	cmd.RunE = c.Run(func(ctx context.Context, names []string) error { return c.listNodes(ctx, names, *ask) })
	return cmd
}

// listing is one network.
type listing struct {
	Network  string             `json:"network"`
	Nodes    []listedNode       `json:"nodes"`
	Problems []topology.Problem `json:"problems"`
}

type listedNode struct {
	topology.Node
	// Agent is "answers" or "silent", or empty without --ask.
	Agent string `json:"agent,omitempty"`
	// record is the path of its variable.
	record string
}

// listNodes prints the nodes, and returns the networks' problems as its error.
func (c *commands) listNodes(ctx context.Context, names []string, ask bool) error {
	directories, err := c.directories(ctx)
	if err != nil {
		return err
	}
	var listings []listing
	var problems error
	listed := 0
	for _, d := range directories {
		l := listingOf(d, names)
		listings = append(listings, l)
		listed += len(l.Nodes)
		for _, p := range l.Problems {
			problems = errors.Join(problems, fmt.Errorf("network %s: %w", l.Network, p))
		}
	}
	if len(names) > 0 && listed == 0 {
		return errors.Join(problems, topology.NoSuchNode(names[0]))
	}
	if ask {
		if err := c.askAgents(ctx, listings); err != nil {
			return err
		}
	}
	return errors.Join(c.printNodes(listings, ask), problems)
}

// listingOf has the named nodes, or all if there are no names.
func listingOf(d *registry.Directory, names []string) listing {
	l := listing{Network: d.Network, Nodes: []listedNode{}, Problems: command.ListOf(d.Problems())}
	for _, n := range d.Nodes() {
		if len(names) == 0 || n.IsNamed(names...) {
			l.Nodes = append(l.Nodes, listedNode{Node: n, record: d.NodePath(n.Subnets[0])})
		}
	}
	return l
}

// askAgents sets each node's Agent.
func (c *commands) askAgents(ctx context.Context, listings []listing) error {
	byRecord := map[string]*listedNode{}
	var records []string
	for _, l := range listings {
		for i := range l.Nodes {
			n := &l.Nodes[i]
			n.Agent = "silent"
			byRecord[n.record] = n
			records = append(records, n.record)
		}
	}
	c.ExpectRecords(Feature{}, records)
	err := toolcommand.Ask(ctx, c.Program, PresenceQuestion, func(answering inquiry.Node, _ struct{}) {
		for _, record := range answering.Records {
			if n := byRecord[record]; n != nil {
				n.Agent = "answers"
			}
		}
	})
	if errors.Is(err, toolcommand.ErrNoAnswer) {
		return nil // The listing says so.
	}
	return err
}

func (c *commands) printNodes(listings []listing, ask bool) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Networks []listing `json:"networks"`
		}{listings})
	}
	header := []string{"NETWORK", "NODE", "ID", "SUBNET", "ADDRESS", "RELEASE"}
	if ask {
		header = append(header, "AGENT")
	}
	table := command.NewTable(header...)
	for _, l := range listings {
		for _, n := range l.Nodes {
			cells := []string{
				l.Network, n.Name, fmt.Sprintf("%.8s", n.ID), command.CommaList(n.Subnets), n.Endpoint().String(), cmp.Or(n.Release, "1.1.0"),
			}
			if ask {
				cells = append(cells, n.Agent)
			}
			table.Add(cells...)
		}
	}
	return c.PrintTable(table)
}
