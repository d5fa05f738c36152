// Package metrics measures the host, for `list --prometheus` and for the agent.
//
// Host returns the core's metrics, and those of each feature that is a Measurer. Family holds one
// metric and prints it in Prometheus's text format. It stands in for Prometheus's client library,
// which every CNI call would have to load.
package metrics
