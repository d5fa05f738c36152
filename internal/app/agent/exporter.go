package agent

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"nomad-bridge-cni/internal/app/doctor"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// exporterSources are what a scrape asks.
type exporterSources struct {
	// Host returns the metrics of `list --prometheus`.
	Host   func() ([]*metrics.Family, error)
	Live   []metrics.LiveMeasurer
	Index  *ledger.Index
	Health func() error
	Log    *slog.Logger
}

// exporter is safe for concurrent use.
type exporter struct {
	sources  exporterSources
	registry *prometheus.Registry

	comparisons, sweeps, lost prometheus.Counter
	sweptAt                   prometheus.Gauge

	mu      sync.Mutex
	calls   *calls
	traffic traffic
	// findings is nil while there is no report.
	findings *metrics.Family
	// pause is in force until pauseEnd.
	pause    time.Duration
	pauseEnd time.Time
}

// newExporter returns an exporter that counts the calls from now on.
func newExporter(sources exporterSources) *exporter {
	registry := prometheus.NewRegistry()
	own := promauto.With(prometheus.WrapRegistererWithPrefix(metrics.Prefix, registry))
	counter := func(name, help string) prometheus.Counter {
		return own.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	e := &exporter{
		sources: sources, registry: registry, calls: newCalls(),
		comparisons: counter("agent_comparisons_total", "Full comparisons that the agent has made at its start, or after an event."),
		sweeps:      counter("agent_sweeps_total", "Sweeps that the agent has finished."),
		lost:        counter("agent_lost_events_total", "Times that the kernel has dropped events, so that everything was compared."),
		sweptAt:     own.NewGauge(prometheus.GaugeOpts{Name: "agent_last_sweep_timestamp_seconds", Help: "When the latest sweep ended."}),
	}
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), collectors.NewGoCollector(), collector{e})
	return e
}

// Compared counts a full comparison of the host.
func (e *exporter) Compared() { e.comparisons.Inc() }

// LostEvents counts a time that the kernel has dropped events.
func (e *exporter) LostEvents() { e.lost.Inc() }

// Repaired counts a repair of the agent's own, which needs no history.
func (e *exporter) Repaired(drift []model.Drift) {
	e.calls.repaired(history.ByAgent, model.CountKinds(drift))
}

// Swept counts a sweep. It also keeps up with the history, in case nobody scrapes.
func (e *exporter) Swept() {
	e.mu.Lock()
	defer e.mu.Unlock()
	_ = e.calls.follow() // a scrape reports it
	e.sweptAt.SetToCurrentTime()
	e.sweeps.Inc()
}

// BackedOff publishes a pause until end.
func (e *exporter) BackedOff(pause time.Duration, end time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pause, e.pauseEnd = pause, end
}

// Examined publishes doctor's report, which is nil if that has failed.
func (e *exporter) Examined(report *doctor.Report) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.findings = metrics.NewGauge("findings", "What doctor found in the latest sweep.")
	if report == nil {
		report = &doctor.Report{Findings: []survey.Finding{{Code: survey.CheckFailed, Severity: survey.Error}}}
	}
	for _, f := range report.Findings {
		e.findings.Add(1, "code", string(f.Code), "severity", string(f.Severity))
	}
}

// Serve answers requests until ctx ends.
func (e *exporter) Serve(ctx context.Context, listener net.Listener) error {
	const scrapers, patience = 4, 30 * time.Second
	mux := http.NewServeMux()
	// A compressor takes a megabyte, which is more than a scrape.
	options := promhttp.HandlerOpts{MaxRequestsInFlight: scrapers, DisableCompression: true}
	mux.Handle("GET /metrics", promhttp.HandlerFor(e.registry, options))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if err := e.sources.Health(); err != nil {
			http.Error(w, model.Printable(cnierr.Message(err)), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	server := &http.Server{
		Handler: mux, ReadTimeout: patience, WriteTimeout: patience, IdleTimeout: 10 * patience, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(e.sources.Log.Handler(), slog.LevelWarn),
	}
	stop := context.AfterFunc(ctx, func() { _ = server.Close() })
	defer stop()
	return fmt.Errorf("serve %s: %w", listener.Addr(), server.Serve(listener))
}

// collector collects what is measured only when someone asks. It describes nothing in advance.
type collector struct{ *exporter }

func (collector) Describe(chan<- *prometheus.Desc) {}

func (s collector) Collect(out chan<- prometheus.Metric) {
	families, err := s.sources.Host()
	if err != nil { // drift that could not be measured must not be published as none
		families = nil
	}
	families = slices.Clip(families)
	for _, feature := range s.sources.Live {
		families = append(families, feature.LiveMetrics(context.Background())...)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	records, _ := s.sources.Index.Records()
	counted, trafficErr := s.traffic.read(records)
	callsErr := s.calls.follow()
	for _, err := range []error{err, trafficErr, callsErr} {
		if err != nil {
			s.sources.Log.Warn("cannot measure everything", "error", cnierr.Message(err))
		}
	}
	if s.findings != nil {
		families = append(families, s.findings)
	}
	healthy := err == nil && s.sources.Health() == nil
	families = append(families, healthGauge(healthy), s.backoffGauge())
	for _, family := range append(families, counted...) {
		sendFamily(out, family)
	}
	s.calls.collect(out)
}

func healthGauge(healthy bool) *metrics.Family {
	gauge := metrics.NewGauge("agent_healthy", "1 if /healthz answers ok and the host could be measured.")
	if healthy {
		gauge.Add(1)
	} else {
		gauge.Add(0)
	}
	return gauge
}

// backoffGauge needs e.mu.
func (e *exporter) backoffGauge() *metrics.Family {
	gauge := metrics.NewGauge("agent_backoff_seconds", "The pause between repairs while another program keeps undoing them.")
	if time.Now().Before(e.pauseEnd) {
		gauge.Add(e.pause.Seconds())
	} else {
		gauge.Add(0)
	}
	return gauge
}

func sendFamily(out chan<- prometheus.Metric, family *metrics.Family) {
	kind := prometheus.GaugeValue
	if family.Type == metrics.Counter {
		kind = prometheus.CounterValue
	}
	for _, series := range family.Series() {
		names := slices.Sorted(maps.Keys(series.Labels))
		var values []string
		for _, name := range names {
			values = append(values, series.Labels[name])
		}
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(family.Name, family.Help, names, nil), kind, series.Value, values...)
	}
}
