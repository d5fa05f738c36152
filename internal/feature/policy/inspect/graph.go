package inspect

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

func (c Commands) graphCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "graph",
		Short: "Print who may reach whom, as Mermaid or DOT",
		Long: `Print which running task groups may connect to each other, to the host and to the
outside. The host may always connect in, which is left out.`,
		Example: "  nomad-bridge-cni policy graph --format dot | dot -Tsvg >policy.svg",
		Args:    cobra.NoArgs,
	}
	format := cmd.Flags().String("format", "mermaid", "`mermaid` or dot")
	flags := AddViewFlags(cmd)
	cmd.RunE = c.Run(func(ctx context.Context, _ []string) error {
		formats := map[string]func(pathGraph) string{"mermaid": pathGraph.mermaid, "dot": pathGraph.dot}
		draw := formats[strings.ToLower(*format)]
		if draw == nil {
			return command.Usagef("--format: %q is unknown; use mermaid or dot", *format)
		}
		v, err := c.Source.View(ctx, *flags)
		if err != nil {
			return err
		}
		graph := v.graph()
		if c.JSON {
			return command.PrintJSON(c.Program, struct {
				Nodes    []string    `json:"nodes"`
				Paths    []spec.Path `json:"paths"`
				Warnings []Warning   `json:"warnings"`
			}{command.ListOf(graph.Nodes), command.ListOf(graph.Paths), WarningsIn(v.Evaluator)})
		}
		c.Warn(WarningsIn(v.Evaluator))
		return c.Println(draw(graph))
	})
	return cmd
}

// pathGraph is who may connect to whom under the policy. A network's own settings may close more.
type pathGraph struct {
	// Nodes has every running task group, even one with no path.
	Nodes []string
	Paths []spec.Path
	// index holds each node's place.
	index map[string]int
}

// graph returns the paths of the view's running containers.
func (v View) graph() pathGraph {
	jobs := v.Jobs()
	g := pathGraph{Paths: v.Paths(jobs, v.Families), index: map[string]int{}}
	add := func(name string) {
		if _, known := g.index[name]; !known {
			g.index[name] = len(g.Nodes)
			g.Nodes = append(g.Nodes, name)
		}
	}
	for _, p := range g.Paths {
		add(p.From)
		add(p.To)
	}
	for _, job := range jobs {
		add(spec.Endpoint{Kind: spec.Container, Job: job}.String())
	}
	return g
}

// mermaid returns a flowchart.
func (g pathGraph) mermaid() string {
	return g.draw(notation{head: "flowchart LR", node: "    n%d[%s]", edge: "    n%d -->|%[3]s| n%[2]d", quote: quoteForMermaid})
}

// quoteForMermaid escapes all but plain characters. Whoever may submit a job chooses its
// name, and Mermaid reads HTML and Markdown in labels.
func quoteForMermaid(text string) string {
	var label strings.Builder
	for _, r := range text {
		if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(" /.,:-", r) {
			label.WriteRune(r)
		} else {
			fmt.Fprintf(&label, "#%d;", r)
		}
	}
	return `"` + label.String() + `"`
}

// dot returns a graph for Graphviz.
func (g pathGraph) dot() string {
	return g.draw(notation{
		head:  "digraph policy {\n    rankdir=LR;",
		node:  "    n%d [label=%s];",
		edge:  "    n%d -> n%d [label=%s];",
		tail:  "\n}",
		quote: strconv.Quote,
	})
}

// notation is a language for graphs.
type notation struct {
	head, tail string
	// node formats a node's number and label. edge formats two such numbers and a label.
	node, edge string
	quote      func(label string) string
}

func (g pathGraph) draw(n notation) string {
	lines := []string{n.head}
	for i, name := range g.Nodes {
		lines = append(lines, fmt.Sprintf(n.node, i, n.quote(model.Printable(name))))
	}
	for _, p := range g.Paths {
		lines = append(lines, fmt.Sprintf(n.edge, g.index[p.From], g.index[p.To], n.quote(p.Ports.String())))
	}
	return strings.Join(lines, "\n") + n.tail
}
