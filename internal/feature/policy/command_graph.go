package policy

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// Graph is who may connect to whom under the policy. A network's own settings may close more.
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

// Mermaid returns a flowchart.
func (g Graph) Mermaid() string {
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

// DOT returns a graph for Graphviz.
func (g Graph) DOT() string {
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

func (g Graph) draw(n notation) string {
	lines := []string{n.head}
	for i, name := range g.Nodes {
		lines = append(lines, fmt.Sprintf(n.node, i, n.quote(model.Printable(name))))
	}
	for _, p := range g.Paths {
		lines = append(lines, fmt.Sprintf(n.edge, g.index[p.From], g.index[p.To], n.quote(p.Ports.String())))
	}
	return strings.Join(lines, "\n") + n.tail
}
