package inspect

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/traffic"
)

// flowChoice is which of the flows that were seen a command takes.
type flowChoice struct {
	network string
	since   time.Duration
	// namespace is empty for all.
	namespace string
}

func addFlowFlags(cmd *cobra.Command) *flowChoice {
	var choice flowChoice
	cmd.Flags().StringVar(&choice.network, "network", "", "choose the policy of network `NAME`, if there are several")
	cmd.Flags().DurationVar(&choice.since, "since", 0, "leave out the flows with no connection in the last `DURATION`, such as 24h")
	return &choice
}

// chosenFlows also takes the namespace from the command's arguments.
func (c Commands) chosenFlows(ctx context.Context, choice *flowChoice, args []string) (traffic.Record, error) {
	if choice.since < 0 {
		return traffic.Record{}, command.Usagef("--since: %s is not a positive duration; write it like 24h", choice.since)
	}
	if len(args) > 0 && args[0] != "*" {
		choice.namespace = args[0]
	}
	seen, err := c.Source.Flows(ctx, choice.network)
	if choice.since > 0 {
		seen = seen.Since(time.Now().Add(-choice.since))
	}
	if choice.namespace != "" {
		seen = seen.Where(func(f traffic.Flow) bool { return f.Touches(choice.namespace) })
	}
	return seen, err
}

// FlowsCommand returns `flows`, which is no subcommand of `policy`.
func (c Commands) FlowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [NAMESPACE]",
		Short: "List who has connected to whom",
		Long: `List the connections that have passed under a policy, by job and port. Even an empty
policy counts them. With NAMESPACE, list only those from or to its jobs.`,
		Example: fmt.Sprintf("  %[1]s flows\n  %[1]s flows prod --since 24h --format dot | dot -Tsvg >flows.svg", c.Name),
		Args:    cobra.MaximumNArgs(1),
	}
	format := cmd.Flags().String("format", "table", "`table`, mermaid or dot")
	choice := addFlowFlags(cmd)
	cmd.RunE = c.Run(func(ctx context.Context, args []string) error {
		language, drawn := notationNamed(*format, "flows")
		if !drawn && *format != "table" {
			return command.Usagef("--format: %q is unknown; use table, mermaid or dot", *format)
		}
		seen, err := c.chosenFlows(ctx, choice, args)
		if err != nil {
			return err
		}
		lines := traffic.Lines(seen.Flows)
		if c.JSON {
			return command.PrintJSON(c, struct {
				Flows      []traffic.Line `json:"flows"`
				Began      time.Time      `json:"countedSince,omitzero"`
				Overflowed time.Time      `json:"overflowedAt,omitzero"`
			}{lines, seen.Began, seen.Overflowed})
		}
		c.warnOfOverflow(seen.Overflowed)
		if drawn {
			return language.draw(c.Stdout, nil, flowLines(lines).edges)
		}
		if len(lines) == 0 {
			return c.Println("No such connection has been seen.")
		}
		return c.PrintTable(flowLines(lines).table())
	})
	return cmd
}

func (c Commands) warnOfOverflow(at time.Time) {
	if !at.IsZero() {
		c.Notef("warning: some flows are missing, because there were more than can be kept; that last happened %s", ago(at))
	}
}

type flowLines []traffic.Line

func (lines flowLines) table() *command.Table {
	table := command.NewTable("FROM", "TO", "PORT", "CONNECTIONS", "LAST")
	for _, l := range lines {
		table.Add(l.From, l.To, l.Port, strconv.FormatUint(l.Connections, 10), ago(l.Last))
	}
	return table
}

func (lines flowLines) edges(yield func(edge) bool) {
	for _, l := range lines {
		if !yield(edge{l.From, l.To, fmt.Sprintf("%s: %d", l.Port, l.Connections)}) {
			return
		}
	}
}

// ago says how long ago a moment was, in one unit.
func ago(moment time.Time) string {
	const day = 24 * time.Hour
	passed := max(time.Since(moment), 0) // Another node's clock may be ahead.
	switch {
	case passed < 2*time.Minute:
		return fmt.Sprintf("%ds ago", passed/time.Second)
	case passed < 2*time.Hour:
		return fmt.Sprintf("%dm ago", passed/time.Minute)
	case passed < 2*day:
		return fmt.Sprintf("%dh ago", passed/time.Hour)
	}
	return fmt.Sprintf("%dd ago", passed/day)
}
