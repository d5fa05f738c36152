package policy

import (
	"context"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Observe implements reconcile.Observer. It finds the tables that hold running containers, and that
// no domain asks for. They stay, or those containers would lose their limits.
func (Feature) Observe(ctx context.Context, h *reconcile.Host, before, after desired.Snapshot) (_ desired.Part, err error) {
	part := PartOf(after)
	part.Orphans, err = tables.ObserveOrphans(ctx, h.NFT(), domainsIn(after))
	if err != nil {
		return part, err
	}
	part.guard, err = observeGuard(ctx, h, before, after)
	return part, err
}

// Desired implements reconcile.Feature. It asks for each domain's tables. What the transaction then
// finds to differ in them tells the review which connections to judge.
func (Feature) Desired(s desired.Snapshot, facts desired.Facts) reconcile.Wants {
	part := PartOf(s)
	domains := domainsIn(s)
	failure := model.Failure{Area: model.InFeatureRules, Networks: part.networks(), LeavesRules: true}
	pending := newReview(s, domains, failure, facts.Interrupted)

	wants := reconcile.Wants{Drift: part.changedFiles}
	wants.Tables = reconcile.Tables{
		Prefix:  tables.TablePrefix,
		Want:    tables.Of(domains, part.Orphans),
		Failure: failure,
		Revert:  part.edited,
		OnDifferences: func(h *reconcile.Host, differences []nft.Difference) model.Report {
			found := tables.Explain(domains, part.Orphans, differences)
			later := pending.add(h, found)
			return model.Report{Drift: found.Drift, Later: later}
		},
	}
	addGuard(&wants, s, domains, pending)
	if emptied := part.emptiedFiles(); len(emptied) > 0 {
		wants.Open = model.Syncers{wants.Open, forgetDomains{part.files, emptied}}
	}
	return wants
}

// forgetDomains deletes the stored domains that have no networks left. It runs once their tables
// are gone: without its stored domain, a table would be taken for one whose file is lost, and kept.
type forgetDomains struct {
	files       Files
	policyFiles []string
}

func (forgetDomains) Diff(context.Context) model.Report { return model.Report{} }

func (f forgetDomains) Apply(context.Context) (report model.Report) {
	for _, file := range f.policyFiles {
		err := f.files.Delete(file)
		report.Fail(model.Failure{Area: model.InFeatureLinks}, err)
	}
	return report
}
