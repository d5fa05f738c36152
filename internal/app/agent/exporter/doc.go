// Package exporter serves the agent's /metrics and /healthz.
//
// A scrape has four sources: the agent's own counters, a comparison of the host, the history,
// from which calls.go counts what other processes have done, and the counters of the
// containers' links, which traffic.go sums by job.
package exporter
