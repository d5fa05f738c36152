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
func (Feature) Metrics(ctx context.Context, h *reconcile.Host, seen *heal.Inspection, _ []model.Network) ([]*metrics.Family, error) {
	domains, err := Evaluators(Domains(seen.Snapshot))
	if len(domains) == 0 {
		return nil, err
	}
	info := metrics.NewGauge("policy_info", "The policies in force.")
	valid := metrics.NewGauge("policy_file_valid",
		"Whether the policy's file can be used. If not, the last good policy is in force.")
	unidentified := metrics.NewGauge("policy_unidentified_containers", "Running containers that have no job identity.")
	// A sum over a job's containers would fall when one stops, which reads as a reset.
	denied := metrics.NewCounter("policy_denied_packets_total", "Packets that the policy dropped, or in audit mode would have.")
	for _, d := range domains {
		info.Add(1, "file", d.File, "mode", d.Mode())
		if _, _, err := ReadFile(d.File); err == nil {
			valid.Add(1, "file", d.File)
		}
		valid.Add(0, "file", d.File)
		unidentified.Add(0, "file", d.File)
		counts, err := tables.Counts(ctx, d.Domain)
		if err != nil {
			return nil, err
		}
		for i, m := range d.Members {
			if !m.Job.Identified() {
				unidentified.Add(1, "file", d.File)
				continue
			}
			for _, direction := range spec.Directions() {
				labels := metrics.JobLabels(m.Network, m.Job.Root())
				labels = append(labels, "container", m.ContainerID, "direction", direction.String())
				denied.Add(float64(counts[i][direction]), labels...)
			}
		}
	}
	return []*metrics.Family{info, valid, unidentified, denied}, nil
}
