package policy

import (
	"context"
	"errors"
	"net/netip"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Feature implements reconcile.Feature, and most of the optional interfaces beside it.
type Feature struct{}

var (
	_ reconcile.Feature      = Feature{}
	_ reconcile.Follower     = Feature{}
	_ reconcile.Observer     = Feature{}
	_ reconcile.PlanChecker  = Feature{}
	_ reconcile.Editor       = Feature{}
	_ reconcile.AddrReleaser = Feature{}
	_ reconcile.Resetter     = Feature{}
)

// Observe implements reconcile.Observer. It finds the running containers that the tables hold and
// the ledger has lost. Their elements stay, or they would lose their limits or their traffic.
func (Feature) Observe(ctx context.Context, h *reconcile.Host, before, after desired.Snapshot) (desired.Part, error) {
	part := PartOf(after)
	// A container that has just left a domain, with its whole network, has not lost its record.
	var known []netip.Addr
	for _, d := range localDomains(before) {
		for _, m := range d.Members {
			known = append(known, m.Addrs...)
		}
	}
	for _, rec := range after.Attachments {
		known = append(known, rec.Addrs()...)
	}
	var err error
	part.Orphans, err = tables.ObserveOrphans(ctx, h.NFT(), Domains(after), known)
	return part, err
}

// Desired implements reconcile.Feature.
func (Feature) Desired(s desired.Snapshot, facts desired.Facts) reconcile.Wants {
	part := PartOf(s)
	domains := Domains(s)
	failure := model.Failure{Area: model.InFeatureRules, Networks: part.networks(), LeavesRules: true}
	pending := newReview(s, domains, failure, facts.Interrupted)

	wants := reconcile.Wants{Drift: part.changedFiles}
	wants.Tables = reconcile.Tables{
		Prefix:  tables.TablePrefix,
		Want:    tables.Of(domains, part.Orphans),
		Failure: failure,
		Revert:  part.edited,
		Explain: func(h *reconcile.Host, differences []nft.Difference) model.Report {
			found := tables.Explain(domains, part.Orphans, differences)
			return model.Report{Drift: found.Drift, Later: pending.add(h, found)}
		},
	}
	if emptied := part.emptiedFiles(); len(emptied) > 0 {
		wants.Open = forgetDomains{part.files, emptied}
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
		report.Fail(model.Failure{Area: model.InFeatureLinks}, f.files.Delete(file))
	}
	return report
}

// Reset implements reconcile.Resetter.
func (Feature) Reset(store ledger.Store, s desired.Snapshot, dryRun bool) (_ reconcile.Cleared, err error) {
	for _, d := range PartOf(s).Domains {
		if !dryRun {
			err = errors.Join(err, FilesIn(store).Delete(d.File))
		}
	}
	return reconcile.Cleared{}, err
}
