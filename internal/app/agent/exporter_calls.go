package agent

import (
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// calls counts what other processes do, from the lines that they add to the history. So
// a call never has to talk to the agent.
type calls struct {
	log                                                    *history.Follower
	total, failures, repairs, changes, reclaims, takeOvers *prometheus.CounterVec
	seconds                                                *prometheus.HistogramVec
}

var (
	commands = []config.Command{config.Add, config.Del, config.Check, config.GC, config.Status}
	actors   = []history.Actor{history.ByCall, history.ByCommand, history.ByAgent}
)

func newCalls() *calls {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: metrics.Prefix + name, Help: help}, labels)
	}
	c := &calls{
		log:       history.DefaultDir.Follow(),
		total:     counter("calls_total", "CNI calls. STATUS counts only if it fails.", "command"),
		failures:  counter("call_failures_total", "CNI calls that failed, by error code.", "command", "code"),
		repairs:   counter("repairs_total", "Repairs that found something wrong, by who made them.", "by"),
		changes:   counter("repair_changes_total", "What those repairs found.", "kind"),
		reclaims:  counter("reclaims_total", "Attachments, leases and rules that were removed without a DEL."),
		takeOvers: counter("port_takeovers_total", "Host ports that a new container took from a running one."),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: metrics.Prefix + "call_duration_seconds", Help: "The time that CNI calls took, less that to load the program.",
			Buckets: []float64{.0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60},
		}, []string{"command"}),
	}
	// Prometheus sees no increase in a series that begins at 1.
	for _, command := range []config.Command{config.Add, config.Del, config.Check} {
		c.total.WithLabelValues(string(command))
		c.seconds.WithLabelValues(string(command))
		for _, code := range cnierr.Codes() {
			c.failures.WithLabelValues(string(command), codeLabel(code))
		}
	}
	for _, by := range actors {
		c.repairs.WithLabelValues(string(by))
	}
	for _, kind := range model.DriftKinds {
		c.changes.WithLabelValues(string(kind))
	}
	c.reclaims.WithLabelValues()
	c.takeOvers.WithLabelValues()
	return c
}

func codeLabel(code cnierr.Code) string { return strconv.FormatUint(uint64(code), 10) }

// follow counts the new lines.
func (c *calls) follow() error {
	return c.log.Read(func(e history.Entry) {
		switch {
		case e.Event == history.Repair && e.By != history.ByAgent && slices.Contains(actors, e.By):
			c.repaired(e.By, e.Changes)
		case e.Event == history.Reclaim:
			c.reclaims.WithLabelValues().Inc()
		case e.Event == history.TakeOver:
			c.takeOvers.WithLabelValues().Inc()
		case slices.Contains(commands, config.Command(e.Event)):
			c.called(e)
		}
	})
}

func (c *calls) called(e history.Entry) {
	command := string(e.Event)
	// A line with a step belongs to a call that has been counted. Only its failure is new.
	if e.Step == "" {
		c.total.WithLabelValues(command).Inc()
		c.seconds.WithLabelValues(command).Observe(e.Seconds)
	}
	if e.Error != "" {
		c.failures.WithLabelValues(command, codeLabel(e.Code)).Inc()
	}
}

func (c *calls) repaired(by history.Actor, changes map[model.DriftKind]int) {
	c.repairs.WithLabelValues(string(by)).Inc()
	for _, kind := range model.DriftKinds {
		c.changes.WithLabelValues(string(kind)).Add(float64(max(changes[kind], 0)))
	}
}

func (c *calls) collect(out chan<- prometheus.Metric) {
	for _, collector := range []prometheus.Collector{c.total, c.failures, c.repairs, c.changes, c.reclaims, c.takeOvers, c.seconds} {
		collector.Collect(out)
	}
}
