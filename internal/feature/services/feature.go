package services

import (
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/services/balancer"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Feature is service names and addresses, as the plugin lists it. The agent lists serve.Feature, which adds to it.
type Feature struct{}

var (
	_ reconcile.Feature           = Feature{}
	_ reconcile.PlanChecker       = Feature{}
	_ reconcile.Observer          = Feature{}
	_ reconcile.Resetter          = Feature{}
	_ reconcile.ServiceLister     = Feature{}
	_ survey.Checker              = Feature{}
	_ metrics.Measurer            = Feature{}
	_ hostcommand.PluginCommander = Feature{}
)

// Desired implements reconcile.Feature.
func (Feature) Desired(s desired.Snapshot, facts desired.Facts) reconcile.Wants {
	wants := reconcile.Wants{Tables: reconcile.Tables{Prefix: balancer.TableName}}
	wants.Tables.Failure = model.Failure{Area: model.InFeatureRules, Link: SinkName}
	addBalancer(&wants, s, facts)
	addResolver(&wants, s)
	return wants
}

// addBalancer asks for the table and the routes of the ranges, or on a host with no served network for their removal.
func addBalancer(wants *reconcile.Wants, s desired.Snapshot, facts desired.Facts) {
	design := designOf(s)
	if len(design.Ranges) == 0 {
		wants.Close = hostnet.Sink{Name: SinkName}
		return
	}
	for _, n := range Served(s) {
		wants.Tables.Failure.Networks = model.Union(wants.Tables.Failure.Networks, n.Name)
	}
	content := partOf(s).content()
	wants.Tables.Want = append(wants.Tables.Want, design.Table(s.In(model.Attached), content))
	wants.Tables.OnDifferences = func(_ *reconcile.Host, differences []nft.Difference) model.Report {
		return model.Report{Drift: nft.Describe(differences), Later: design.StaleFlows(content, differences, facts.Interrupted)}
	}
	wants.Open = hostnet.Sink{Name: SinkName, Ranges: design.Ranges}
}

// Reset implements reconcile.Resetter.
func (Feature) Reset(store ledger.Store, _ desired.Snapshot, dryRun bool) (cleared reconcile.Cleared, err error) {
	files := FilesIn(store)
	if !files.Exist() {
		return cleared, nil
	}
	cleared.Changes = []model.Drift{{Kind: model.Stale, What: "stored services"}}
	if dryRun {
		return cleared, nil
	}
	return cleared, files.deleteAll()
}
