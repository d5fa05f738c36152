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
// no realm asks for. They stay, or those containers would lose their limits.
func (Feature) Observe(ctx context.Context, h *reconcile.Host, before, after desired.Snapshot) (_ desired.Part, err error) {
	part := PartOf(after)
	part.Orphans, err = tables.ObserveOrphans(ctx, h.NFT(), realmsIn(after))
	if err != nil {
		return part, err
	}
	part.named = observeNamed(h.Store, after)
	part.guard, err = observeGuard(ctx, h, before, after)
	return part, err
}

// Desired implements reconcile.Feature. It asks for each realm's tables. What the transaction then
// finds to differ in them tells the review which connections to judge.
func (Feature) Desired(s desired.Snapshot, facts desired.Facts) reconcile.Wants {
	part := PartOf(s)
	realms := realmsIn(s)
	failure := model.Failure{Area: model.InFeatureRules, Networks: part.networks(), LeavesRules: true}
	pending := newReview(s, realms, failure, facts.Interrupted)

	wants := reconcile.Wants{Drift: part.changedFiles}
	wants.Tables = reconcile.Tables{
		Prefix:  tables.TablePrefix,
		Want:    tables.Of(realms, part.Orphans),
		Failure: failure,
		Revert:  part.edited,
		OnDifferences: func(h *reconcile.Host, differences []nft.Difference) model.Report {
			found := tables.Explain(realms, part.Orphans, differences)
			later := pending.add(h, found)
			return model.Report{Drift: found.Drift, Later: later}
		},
	}
	addGuard(&wants, s, realms, pending)
	if part.guard != nil { // The fast path changes no set of a domain.
		for i, table := range wants.Tables.Want {
			wants.Tables.Want[i].Timed = part.named[table.TableID]
		}
		wants.Open = model.Syncers{namedSyncer{part.guard.host, realms, failure}, wants.Open}
	}
	if emptied := part.emptiedFiles(); len(emptied) > 0 {
		wants.Open = model.Syncers{wants.Open, forgetRealms{part.files, emptied}}
	}
	return wants
}

// forgetRealms deletes the stored realms that have no networks left. It runs once their tables
// are gone: without its stored realm, a table would be taken for one whose file is lost, and kept.
type forgetRealms struct {
	files       Files
	policyFiles []string
}

func (forgetRealms) Diff(context.Context) model.Report { return model.Report{} }

func (f forgetRealms) Apply(context.Context) (report model.Report) {
	for _, file := range f.policyFiles {
		err := f.files.Delete(file)
		report.Fail(model.Failure{Area: model.InFeatureLinks}, err)
	}
	return report
}
