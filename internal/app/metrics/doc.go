// Package metrics measures the host, for `list --prometheus` and for the agent. It has the
// core's metrics, and adds those of each feature that is a survey.Measurer.
package metrics
