package inspect

import (
	"bufio"
	"fmt"
	"io"
	"iter"
	"strconv"
	"strings"
	"unicode"

	"nomad-bridge-cni/internal/model"
)

// notation is a language for graphs.
type notation struct {
	head, tail string
	// node formats a node's number and label. edge formats two such numbers and a label.
	node, edge string
	quote      func(label string) string
}

// notationNamed returns the one that --format names. title names the graph, where the language wants that.
func notationNamed(format, title string) (n notation, known bool) {
	switch strings.ToLower(format) {
	case "mermaid":
		return notation{head: "flowchart LR\n", node: "    n%d[%s]\n", edge: "    n%d -->|%[3]s| n%[2]d\n", quote: quoteForMermaid}, true
	case "dot":
		return notation{
			head:  "digraph " + title + " {\n    rankdir=LR;\n",
			node:  "    n%d [label=%s];\n",
			edge:  "    n%d -> n%d [label=%s];\n",
			tail:  "}\n",
			quote: strconv.Quote,
		}, true
	}
	return n, false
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

type edge struct{ from, to, label string }

// draw writes each edge as it comes, and each node before its first edge. nodes are drawn even if they have none.
func (n notation) draw(to io.Writer, nodes []string, edges iter.Seq[edge]) error {
	w := bufio.NewWriter(to) // It keeps its first error for Flush.
	numbers := map[string]int{}
	numberOf := func(name string) int {
		number, drawn := numbers[name]
		if !drawn {
			number = len(numbers)
			numbers[name] = number
			fmt.Fprintf(w, n.node, number, n.quote(model.Printable(name)))
		}
		return number
	}

	fmt.Fprint(w, n.head)
	for _, name := range nodes {
		numberOf(name)
	}
	var label, quoted string // Long runs of edges have the same.
	for e := range edges {
		if e.label != label {
			label, quoted = e.label, n.quote(e.label)
		}
		fmt.Fprintf(w, n.edge, numberOf(e.from), numberOf(e.to), quoted)
	}
	fmt.Fprint(w, n.tail)
	return w.Flush()
}
