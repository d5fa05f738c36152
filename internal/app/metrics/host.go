// Package metrics measures the host, for `list --prometheus` and for the agent. It does
// not use Prometheus's client library, which every CNI call would have to load.
package metrics

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/facts"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/metric"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Host compares the host with the ledger, and counts. It changes nothing.
func Host(ctx context.Context, h *reconcile.Host, files []*conflist.File) ([]*metric.Family, error) {
	seen, err := heal.Inspect(ctx, h)
	if err != nil {
		return nil, err
	}
	var networks []model.Network
	for _, f := range files {
		if f.InForce() && f.Network != nil {
			networks = append(networks, facts.Plan(ctx, h.Store, f.Network, config.Call{}).Network)
		}
	}
	networks = append(networks, seen.InForce()...)
	uses, err := survey.CountLeases(networks)
	// Drift that could not be measured must not be published as none.
	if err := errors.Join(err, seen.Err); err != nil {
		return nil, err
	}
	policies, err := policyFamilies(ctx, h, seen.Contents)
	return slices.Concat(familiesOf(networks, uses, seen), policies, clusterFamilies(networks, seen.Meshes)), err
}

func familiesOf(networks []model.Network, uses []survey.PoolUse, seen *heal.Inspection) []*metric.Family {
	info := metric.NewGauge("build_info", "The release of the plugin.")
	info.Add(1, "version", config.Release)

	size := metric.NewGauge("pool_addresses", "Addresses that host-local can lease.")
	leased := metric.NewGauge("pool_leased_addresses", "Addresses that host-local has leased.")
	for _, pool := range uses {
		size.Add(pool.Size, "network", pool.Network, "subnet", pool.Subnet.String())
		leased.Add(float64(pool.Leased), "network", pool.Network, "subnet", pool.Subnet.String())
	}

	attachments := metric.NewGauge("attachments", "Attachments, by whether their owner lives.")
	jobs := metric.NewGauge("job_attachments", "Attachments of running containers, by Nomad job.")
	for _, n := range networks {
		for _, state := range []reconcile.Owner{reconcile.OwnerAlive, reconcile.OwnerDead, reconcile.OwnerPending} {
			attachments.Add(0, "network", n.Name, "owner", string(state))
		}
	}
	for rec, owner := range seen.Owners() {
		attachments.Add(1, "network", rec.Network.Name, "owner", string(owner))
		if owner == reconcile.OwnerAlive && rec.Job.ID != "" {
			jobs.Add(1, metric.JobLabels(rec.Network.Name, rec.Job)...)
		}
	}

	drift := metric.NewGauge("drift", "Differences between the host and the records, which repair would mend.")
	for _, kind := range model.DriftKinds {
		drift.Add(0, "kind", string(kind))
	}
	for _, d := range seen.Drift {
		drift.Add(1, "kind", string(d.Kind))
	}

	lost := metric.NewGauge("admin_rules_lost", "The operator's rules that a flush has taken from an admin chain.")
	for _, shared := range seen.Rules.Chains {
		if shared.AdminChain != "" {
			lost.Add(0, "chain", shared.AdminChain)
		}
	}
	for _, chain := range seen.AdminChains {
		lost.Add(float64(len(chain.Lost)), "chain", chain.Name)
	}
	return []*metric.Family{info, size, leased, attachments, jobs, drift, lost}
}
