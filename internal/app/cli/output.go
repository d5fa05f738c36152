package cli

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
	"nomad-bridge-cni/internal/model/config"
)

// colour is an ANSI code.
type colour string

const (
	plain  colour = ""
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

// paint colours text on a terminal, unless the user has asked for no colour.
func (a *app) paint(c colour, text string) string {
	file, ok := a.Stdout.(*os.File)
	if c == plain || !ok || !term.IsTerminal(int(file.Fd())) || a.Getenv("NO_COLOR") != "" || a.Getenv("TERM") == "dumb" {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

// row is a line of a table. Only its last cell can have a colour, since the
// codes would count towards a column's width.
type row struct {
	cells  []string
	colour colour
}

func (a *app) printTable(header []string, rows []row) error {
	w := tabwriter.NewWriter(a.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, strings.Join(header, "\t"))
	for _, r := range rows {
		cells := make([]string, len(r.cells))
		for i, cell := range r.cells {
			cells[i] = model.Printable(cmp.Or(cell, "-"))
		}
		cells[len(cells)-1] = a.paint(r.colour, cells[len(cells)-1])
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	return w.Flush()
}

func (a *app) println(text string) error {
	_, err := fmt.Fprintln(a.Stdout, text)
	return err
}

// notef writes a line to standard error.
func (a *app) notef(format string, args ...any) {
	fmt.Fprintf(a.Stderr, "%s: %s\n", config.PluginName, model.Printable(fmt.Sprintf(format, args...)))
}

func printJSON[T any](a *app, document T) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(document); err != nil {
		return err
	}
	_, err := a.Stdout.Write(model.PrintableJSON(text.Bytes()))
	return err
}

// listOf keeps an empty list from being null in JSON.
func listOf[T any](items []T) []T { return append([]T{}, items...) }

// messages returns the errors that err joins. It is empty for nil.
func messages(err error) []string {
	if err == nil {
		return []string{}
	}
	return strings.Split(strings.TrimSpace(err.Error()), "\n")
}

func commaList[T any](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = fmt.Sprint(item)
	}
	return strings.Join(texts, ",")
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}
