package admin

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// Graph is who may connect to whom.
type Graph struct {
	// Nodes has every running task group, even one with no path.
	Nodes []string
	Paths []spec.Path
	// index holds each node's place.
	index map[string]int
}

// Graph returns the paths of the view's running containers.
func (v View) Graph() Graph {
	jobs := v.Jobs()
	g := Graph{Paths: v.Paths(jobs, v.Families), index: map[string]int{}}
	add := func(name string) {
		if _, known := g.index[name]; !known {
			g.index[name], g.Nodes = len(g.Nodes), append(g.Nodes, name)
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

// Mermaid returns a flowchart.
func (g Graph) Mermaid() string {
	// Whoever may submit a job chooses its name, and Mermaid reads HTML and Markdown in labels.
	return g.draw("flowchart LR", "    n%d[%s]", "    n%d -->|%[3]s| n%[2]d", "", func(text string) string {
		var label strings.Builder
		for _, r := range text {
			if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(" /.,:-", r) {
				label.WriteRune(r)
			} else {
				fmt.Fprintf(&label, "#%d;", r)
			}
		}
		return `"` + label.String() + `"`
	})
}

// DOT returns a graph for Graphviz.
func (g Graph) DOT() string {
	return g.draw("digraph policy {\n    rankdir=LR;", "    n%d [label=%s];", "    n%d -> n%d [label=%s];", "\n}", strconv.Quote)
}

func (g Graph) draw(head, node, edge, tail string, quote func(string) string) string {
	lines := []string{head}
	for i, name := range g.Nodes {
		lines = append(lines, fmt.Sprintf(node, i, quote(model.Printable(name))))
	}
	for _, p := range g.Paths {
		lines = append(lines, fmt.Sprintf(edge, g.index[p.From], g.index[p.To], quote(p.Ports.String())))
	}
	return strings.Join(lines, "\n") + tail
}
