// Package metric holds metrics, and prints them in Prometheus's text format. It stands in for
// Prometheus's client library, which every CNI call would have to load.
package metric
