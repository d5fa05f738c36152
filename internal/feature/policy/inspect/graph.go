package inspect

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"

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
		Example: "  " + c.Name + " policy graph --format dot | dot -Tsvg >policy.svg",
		Args:    cobra.NoArgs,
	}
	format := cmd.Flags().String("format", "mermaid", "`mermaid` or dot")
	flags := AddViewFlags(cmd)
	cmd.RunE = c.Run(func(ctx context.Context, _ []string) error {
		language, known := notationNamed(*format, "policy")
		if !known {
			return command.Usagef("--format: %q is unknown; use mermaid or dot", *format)
		}
		v, err := c.Source.View(ctx, *flags)
		if err != nil {
			return err
		}
		graph := v.graph(ctx)
		if c.JSON {
			return cmp.Or(c.printGraph(graph, WarningsIn(v.Evaluator)), context.Cause(ctx))
		}
		c.Warn(WarningsIn(v.Evaluator))
		if len(v.Audited) > 0 {
			c.Notef("the rules in audit mode close nothing, and so have no part in the graph")
		}
		return cmp.Or(language.draw(c.Stdout, graph.groups, graph.edges), context.Cause(ctx))
	})
	return cmd
}

// pathGraph is who may connect to whom under the policy. A network's own settings may close more.
type pathGraph struct {
	// groups has every running task group, even one with no path.
	groups []string
	// paths may be as many as the pairs of groups, so they are printed as they come.
	paths iter.Seq[spec.Path]
}

// graph returns the paths of the view's running containers. They end early if ctx does.
func (v View) graph(ctx context.Context) (g pathGraph) {
	jobs := v.Jobs()
	g.paths = func(yield func(spec.Path) bool) {
		for p := range v.Paths(jobs, v.Families) {
			if ctx.Err() != nil || !yield(p) {
				return
			}
		}
	}
	for _, job := range jobs {
		g.groups = append(g.groups, spec.Endpoint{Kind: spec.Container, Job: job}.String())
	}
	slices.Sort(g.groups)
	return g
}

func (g pathGraph) edges(yield func(edge) bool) {
	for p := range g.paths {
		if !yield(edge{p.From, p.To, p.Ports.String()}) {
			return
		}
	}
}

// printGraph writes a JSON object that begins with the paths, one on each line.
func (c Commands) printGraph(g pathGraph, warnings []Warning) error {
	nodes := map[string]bool{}
	for _, name := range g.groups {
		nodes[name] = true
	}
	w := bufio.NewWriter(c.Stdout) // It keeps its first error for Flush.
	fmt.Fprint(w, "{\n  \"paths\": [")
	separator := ""
	for p := range g.paths {
		nodes[p.From] = true
		nodes[p.To] = true
		line, err := json.Marshal(p)
		if err != nil {
			return err
		}
		fmt.Fprintf(w, "%s\n    %s", separator, model.PrintableJSON(line))
		separator = ","
	}

	// The other members come from PrintJSON, which may add some of the program's own.
	var rest bytes.Buffer
	buffered := *c.Program
	buffered.Stdout = &rest
	err := command.PrintJSON(&buffered, struct {
		Nodes    []string  `json:"nodes"`
		Warnings []Warning `json:"warnings"`
	}{command.ListOf(slices.Sorted(maps.Keys(nodes))), warnings})
	if err != nil {
		return err
	}
	fmt.Fprintf(w, "\n  ],%s", bytes.TrimPrefix(rest.Bytes(), []byte("{")))
	return w.Flush()
}
