package metrics

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Prefix begins the name of every metric.
const Prefix = "nomad_bridge_cni_"

// Type is a metric's type, as Prometheus names it.
type Type string

// The types.
const (
	Gauge   Type = "gauge"
	Counter Type = "counter"
)

// Family is one metric. No series can appear in it twice, which would fail a whole scrape.
type Family struct {
	Name, Help string
	Type       Type
	// series is keyed by the labels as they are printed.
	series map[string]Series
}

// Series is one value of a family.
type Series struct {
	Labels map[string]string
	Value  float64
}

// NewGauge returns a family without series. name is what follows Prefix.
func NewGauge(name, help string) *Family {
	return &Family{Prefix + name, help, Gauge, map[string]Series{}}
}

// NewCounter is NewGauge for a value that only grows.
func NewCounter(name, help string) *Family {
	return &Family{Prefix + name, help, Counter, map[string]Series{}}
}

// Add adds to a series. labels are names and values in turn.
func (f *Family) Add(value float64, labels ...string) {
	series := Series{Labels: map[string]string{}}
	var pairs []string
	for pair := range slices.Chunk(labels, 2) {
		text := model.Printable(pair[1])
		series.Labels[pair[0]] = text
		// Of printable text, Go and Prometheus escape the same two characters.
		pairs = append(pairs, pair[0]+"="+strconv.Quote(text))
	}
	key := "{" + strings.Join(pairs, ",") + "}"
	series.Value = f.series[key].Value + value
	f.series[key] = series
}

// Series returns them in no order.
func (f *Family) Series() []Series { return slices.Collect(maps.Values(f.series)) }

// Text returns families in Prometheus's text format.
func Text(families []*Family) string {
	var lines []string
	for _, f := range families {
		lines = append(lines, "# HELP "+f.Name+" "+f.Help, "# TYPE "+f.Name+" "+string(f.Type))
		for _, labels := range slices.Sorted(maps.Keys(f.series)) {
			lines = append(lines, f.Name+labels+" "+strconv.FormatFloat(f.series[labels].Value, 'g', -1, 64))
		}
	}
	return strings.Join(lines, "\n") + "\n"
}

// JobLabels returns the labels of a job's series. Prometheus itself sets one named "job".
func JobLabels(network string, job model.Job) []string {
	return []string{"network", network, "nomad_namespace", job.Namespace, "nomad_job", job.ID}
}
