package command

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"

	"golang.org/x/term"

	"nomad-bridge-cni/internal/model"
)

// Colour is an ANSI code.
type Colour string

// The colours.
const (
	Plain  Colour = ""
	Red    Colour = "31"
	Green  Colour = "32"
	Yellow Colour = "33"
)

// Paint colours text on a terminal, unless the user has asked for no colour.
func (p *Program) Paint(c Colour, text string) string {
	if c == Plain || !p.showsColour() {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

func (p *Program) showsColour() bool {
	file, isFile := p.Stdout.(*os.File)
	isTerminal := isFile && term.IsTerminal(int(file.Fd()))
	return isTerminal && p.Getenv("NO_COLOR") == "" && p.Getenv("TERM") != "dumb"
}

// Table is output in aligned columns. Its cells may hold any text, and an empty one shows as a dash.
type Table struct {
	header []string
	rows   []row
}

type row struct {
	cells  []string
	colour Colour
}

// NewTable returns one with no rows.
func NewTable(header ...string) *Table { return &Table{header: header} }

// Add appends a row.
func (t *Table) Add(cells ...string) { t.AddColoured(Plain, cells...) }

// AddColoured appends a row whose last cell has a colour. No other cell can have one, since
// the codes would count towards its column's width.
func (t *Table) AddColoured(c Colour, cells ...string) { t.rows = append(t.rows, row{cells, c}) }

// Len returns the number of rows.
func (t *Table) Len() int { return len(t.rows) }

// PrintTable writes it to standard output.
func (p *Program) PrintTable(t *Table) error {
	w := tabwriter.NewWriter(p.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, strings.Join(t.header, "\t"))
	for _, r := range t.rows {
		cells := make([]string, len(r.cells))
		for i, cell := range r.cells {
			cells[i] = model.Printable(cmp.Or(cell, "-"))
		}
		last := len(cells) - 1
		cells[last] = p.Paint(r.colour, cells[last])
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	return w.Flush()
}

// Println writes lines to standard output, as they are.
func (p *Program) Println(lines ...string) error {
	_, err := fmt.Fprintln(p.Stdout, strings.Join(lines, "\n"))
	return err
}

// Notef writes a line to standard error.
func (p *Program) Notef(format string, args ...any) {
	fmt.Fprintf(p.Stderr, "%s: %s\n", p.Name, model.Printable(fmt.Sprintf(format, args...)))
}

// Output is a Program, or whatever embeds one.
type Output interface{ program() *Program }

func (p *Program) program() *Program { return p }

// PrintJSON writes an indented document to standard output.
func PrintJSON[T any](p Output, document T) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(document); err != nil {
		return err
	}
	return p.program().writeJSON(text.Bytes())
}

func (p *Program) writeJSON(document []byte) (err error) {
	if p.AmendJSON != nil {
		document, err = p.AmendJSON(document)
	}
	if err == nil {
		_, err = p.Stdout.Write(model.PrintableJSON(document))
	}
	return err
}

// PrintJSONLine writes a document to standard output, on one line.
func PrintJSONLine[T any](p Output, document T) error {
	return json.NewEncoder(p.program().Stdout).Encode(document)
}

// ListOf keeps an empty list from being null in JSON.
func ListOf[T any](items []T) []T { return append([]T{}, items...) }

// Messages returns the errors that err joins. It is empty for nil.
func Messages(err error) []string {
	if err == nil {
		return []string{}
	}
	return strings.Split(strings.TrimSpace(err.Error()), "\n")
}

// CommaList writes items for one cell of a table.
func CommaList[T any](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = fmt.Sprint(item)
	}
	return strings.Join(texts, ",")
}

// Few writes the first names of a list, and the number of the others.
func Few(names []string) string {
	const most = 3
	if len(names) <= most+1 {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
}

// Count writes a number with its noun, as in "1 rule" and "2 rules".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}
