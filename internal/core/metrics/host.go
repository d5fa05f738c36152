package metrics

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Measurer is a feature that has metrics.
type Measurer interface {
	// Metrics returns none on a host that does not use the feature. networks are those that
	// are configured or in force.
	Metrics(ctx context.Context, h *reconcile.Host, seen *heal.Inspection, networks []model.Network) ([]*Family, error)
}

// LiveMeasurer is a feature that counts inside the agent. It is asked at every scrape, so it must be quick.
type LiveMeasurer interface {
	LiveMetrics(ctx context.Context) []*Family
}

// Host compares the host with the ledger, and counts. It changes nothing. If a feature cannot
// be measured, the other metrics are returned with its error.
func Host(ctx context.Context, h *reconcile.Host, files []*conflist.File) ([]*Family, error) {
	seen, err := heal.Inspect(ctx, h)
	if err != nil {
		return nil, err
	}
	var networks []model.Network
	for _, f := range files {
		if f.InForce() && f.Network != nil {
			networks = append(networks, h.Plan(ctx, f.Network, config.Call{}).Network)
		}
	}
	networks = append(networks, seen.InForce()...)
	pools, err := survey.CountLeases(networks)
	// Drift that could not be measured must not be published as none.
	if err := errors.Join(err, seen.Err); err != nil {
		return nil, err
	}

	families := []*Family{buildInfo()}
	families = append(families, poolFamilies(pools)...)
	families = append(families, attachmentFamilies(networks, seen)...)
	families = append(families, driftFamily(h.Features.DriftKinds(), seen), lostRulesFamily(seen))
	var errs []error
	for _, feature := range reconcile.Implementing[Measurer](h.Features) {
		more, err := feature.Metrics(ctx, h, seen, networks)
		families = append(families, more...)
		errs = append(errs, err)
	}
	return families, errors.Join(errs...)
}

func buildInfo() *Family {
	info := NewGauge("build_info", "The release of the plugin.")
	info.Add(1, "version", config.Release)
	return info
}

func poolFamilies(pools []survey.PoolUse) []*Family {
	size := NewGauge("pool_addresses", "Addresses that host-local can lease.")
	leased := NewGauge("pool_leased_addresses", "Addresses that host-local has leased.")
	for _, pool := range pools {
		size.Add(pool.Size, "network", pool.Network, "subnet", pool.Subnet.String())
		leased.Add(float64(pool.Leased), "network", pool.Network, "subnet", pool.Subnet.String())
	}
	return []*Family{size, leased}
}

func attachmentFamilies(networks []model.Network, seen *heal.Inspection) []*Family {
	attachments := NewGauge("attachments", "Attachments, by whether their owner lives.")
	jobs := NewGauge("job_attachments", "Attachments of running containers, by Nomad job.")
	for _, n := range networks {
		for _, state := range []reconcile.Owner{reconcile.OwnerAlive, reconcile.OwnerDead, reconcile.OwnerPending} {
			attachments.Add(0, "network", n.Name, "owner", string(state))
		}
	}
	for rec, owner := range seen.Owners() {
		attachments.Add(1, "network", rec.Network.Name, "owner", string(owner))
		if owner == reconcile.OwnerAlive && (rec.Job.Identified() || rec.Job.ID != "") {
			jobs.Add(1, JobLabels(rec.Network.Name, rec.Job)...)
		}
	}
	return []*Family{attachments, jobs}
}

func driftFamily(kinds []model.DriftKind, seen *heal.Inspection) *Family {
	drift := NewGauge("drift", "Differences between the host and the records, which repair would mend.")
	for _, kind := range kinds {
		drift.Add(0, "kind", string(kind))
	}
	for _, d := range seen.Drift {
		drift.Add(1, "kind", string(d.Kind))
	}
	return drift
}

func lostRulesFamily(seen *heal.Inspection) *Family {
	lost := NewGauge("admin_rules_lost", "The operator's rules that a flush has taken from an admin chain.")
	for _, shared := range seen.Rules.Chains {
		if shared.AdminChain != "" {
			lost.Add(0, "chain", shared.AdminChain)
		}
	}
	for _, chain := range seen.Notes.AdminChains {
		lost.Add(float64(len(chain.Lost)), "chain", chain.Name)
	}
	return lost
}
