package policy

import (
	"context"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/model"
)

// Metrics measures the policies in force. It returns none on a host without a policy.
func (f Feature) Metrics(ctx context.Context, h *reconcile.Host, seen *heal.Inspection, _ []model.Network) ([]*metrics.Family, error) {
	realms, err := evaluatorsOf(realmsIn(seen.Snapshot))
	if len(realms) == 0 {
		return nil, err
	}
	info := metrics.NewGauge("policy_info", "The policies in force.")
	valid := metrics.NewGauge("policy_file_valid",
		"Whether the policy's file can be used. If not, the last good policy is in force.")
	unidentified := metrics.NewGauge("policy_unidentified_containers", "Running containers that have no job identity.")
	denied := metrics.NewCounter("policy_denied_packets_total", "Packets that the policy dropped, or in audit mode would have.")
	for _, d := range realms {
		info.Add(1, "file", d.File, "mode", d.Mode())
		valid.Add(validity(d.File), "file", d.File)
		unidentified.Add(float64(countUnidentified(d.Members)), "file", d.File)
		if err := addDenied(ctx, denied, d.Realm); err != nil {
			return nil, err
		}
	}
	bypasses, err := bypassFamilies(PartOf(seen.Snapshot), realms, f.census(ctx, h))
	return append([]*metrics.Family{info, valid, unidentified, denied}, bypasses...), err
}

// bypassFamilies counts the allocations that run outside each policy, and says whether that count is whole.
func bypassFamilies(part Part, realms []*spec.Evaluator, census Census) ([]*metrics.Family, error) {
	outside := metrics.NewGauge("policy_outside_allocations", "Allocations of limited namespaces that run outside the policy.")
	for _, d := range realms {
		outside.Add(0, "file", d.File)
	}
	bypasses, err := part.Bypasses(census.Allocations)
	for _, b := range bypasses {
		outside.Add(1, "file", b.File)
	}
	checked := metrics.NewGauge("policy_allocations_checked", "Whether Nomad has shown all of this node's allocations.")
	if census.Failure == "" {
		checked.Add(1)
	} else {
		checked.Add(0)
	}
	return []*metrics.Family{outside, checked}, err
}

// validity is 1 if a policy file can be used, and otherwise 0.
func validity(file string) float64 {
	if _, err := readPolicy(file); err != nil {
		return 0
	}
	return 1
}

func countUnidentified(members []spec.Member) (count int) {
	for _, m := range members {
		if !m.Job.Identified() {
			count++
		}
	}
	return count
}

// addDenied adds the kernel's counts of denied packets. Each container has series of its own: a sum
// over a job would fall when one of its containers stops, and Prometheus would take that for a reset.
func addDenied(ctx context.Context, denied *metrics.Family, d spec.Realm) error {
	counts, err := tables.Counts(ctx, d)
	if err != nil {
		return err
	}
	for i, m := range d.Members {
		if !m.Job.Identified() {
			continue
		}
		for _, direction := range spec.Directions() {
			labels := metrics.JobLabels(m.Network, m.Job.Root())
			labels = append(labels, "container", m.ContainerID, "direction", direction.String())
			denied.Add(float64(counts[i][direction]), labels...)
		}
	}
	return nil
}
