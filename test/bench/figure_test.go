package bench

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
)

// quantity is what a row measures. The table lists them in this order.
type quantity int

const (
	addRunning quantity = iota
	addBare
	delRunning
	fill
	addPorts
	delPorts
	burst
	addFlows
	delFlows
	connections
	memory
)

var quantities = map[quantity]struct{ label, noun, unit string }{
	addRunning:  {"ADD, %s running", "container", "ms"},
	addBare:     {"ADD without ports, %s running", "container", "ms"},
	delRunning:  {"DEL, %s running", "container", "ms"},
	fill:        {"%s in a row", "ADD", "s"},
	addPorts:    {"ADD with %s", "port", "ms"},
	delPorts:    {"DEL with %s", "port", "ms"},
	burst:       {"%s in parallel", "ADD", "s"},
	addFlows:    {"ADD, %s in conntrack", "flow", "ms"},
	delFlows:    {"DEL, %s in conntrack", "flow", "ms"},
	connections: {"New connections, %s running", "container", "per s"},
	memory:      {"Peak memory, %s running", "container", "MB"},
}

// row is a quantity at one size.
type row struct {
	Quantity quantity
	Size     int
}

func (r row) unit() string { return quantities[r.Quantity].unit }

func (r row) label() string {
	q := quantities[r.Quantity]
	count := grouped(r.Size) + " " + q.noun
	if r.Size != 1 {
		count += "s"
	}
	return fmt.Sprintf(q.label, count)
}

func (r row) title() string { return r.label() + " (" + r.unit() + ")" }

// figure is one contender's samples for one row.
type figure struct {
	Contender contender
	Row       row
	Samples   []float64
	// Failed counts the ADDs that returned an error or whose port did not answer.
	Failed int
}

func (f figure) value() float64 {
	if f.Row.Quantity == memory {
		return slices.Max(f.Samples)
	}
	return median(f.Samples)
}

func (f figure) cell() string {
	if f.Failed > 0 {
		return fmt.Sprintf("%s (%d; %d ADDs failed)", rounded(f.value()), len(f.Samples), f.Failed)
	}
	return fmt.Sprintf("%s (%d)", rounded(f.value()), len(f.Samples))
}

type results []figure

func (all results) find(c contender, r row) (figure, bool) {
	for _, f := range all {
		if f.Contender == c && f.Row == r {
			return f, true
		}
	}
	return figure{}, false
}

// pool adds figures, joining the samples of those that it has already.
func (all results) pool(more results) results {
	for _, f := range more {
		i := slices.IndexFunc(all, func(o figure) bool { return o.Contender == f.Contender && o.Row == f.Row })
		if i < 0 {
			all = append(all, f)
			continue
		}
		all[i].Samples, all[i].Failed = append(all[i].Samples, f.Samples...), all[i].Failed+f.Failed
	}
	return all
}

func (all results) rows() []row {
	rows := make([]row, len(all))
	for i, f := range all {
		rows[i] = f.Row
	}
	slices.SortFunc(rows, func(a, b row) int { return cmp.Or(cmp.Compare(a.Quantity, b.Quantity), cmp.Compare(a.Size, b.Size)) })
	return slices.Compact(rows)
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// rounded keeps three digits, or all those before the point.
func rounded(v float64) string {
	switch {
	case v < 10:
		return fmt.Sprintf("%.2f", v)
	case v < 100:
		return fmt.Sprintf("%.1f", v)
	default:
		return grouped(int(v + 0.5))
	}
}

func grouped(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", grouped(n/1000), n%1000)
}
