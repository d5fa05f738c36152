package reconcile

import (
	"context"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Tables are nftables tables that belong together, and that are written in one transaction.
type Tables struct {
	// Prefix starts the name of each. A table in the kernel that has it, and that is not wanted, is
	// deleted. With neither a prefix nor a table, the kernel is not read.
	Prefix string
	Want   []nft.Table
	// Failure says who depends on the tables. Its Err is filled in if they cannot be written.
	Failure model.Failure
	// Revert fails the transaction in that case, and has the feature's files put back as they were.
	Revert bool
	// OnDifferences words the differences, and returns the work that follows from mending them. It serves
	// the full comparison and the fast path alike. If it is nil, they get the engine's wording.
	//
	// One transaction may call it several times. If a write fails, the work of that call is dropped.
	OnDifferences func(h *Host, differences []nft.Difference) model.Report
}

func (t Tables) report(h *Host, differences []nft.Difference) model.Report {
	if t.OnDifferences == nil {
		return model.Report{Drift: nft.Describe(differences)}
	}
	return t.OnDifferences(h, differences)
}

// tableSyncer is the model.Syncer of any Tables.
type tableSyncer struct {
	host   *Host
	tables Tables
}

func (s tableSyncer) Diff(ctx context.Context) model.Report {
	report, _ := s.compare(ctx)
	return report
}

func (s tableSyncer) Apply(ctx context.Context) model.Report {
	report, differences := s.compare(ctx)
	if _, err := s.host.nft.Write(ctx, differences...); err != nil {
		report.Later = nil // nothing has changed, so nothing follows
		report.Fail(s.tables.Failure, err)
	}
	return report
}

func (s tableSyncer) compare(ctx context.Context) (report model.Report, differences []nft.Difference) {
	if s.tables.Prefix == "" && len(s.tables.Want) == 0 {
		return report, nil
	}
	differences, err := s.host.nft.Compare(ctx, s.tables.Prefix, s.tables.Want)
	if err != nil {
		report.Fail(s.tables.Failure, err)
		return report, nil
	}
	return s.tables.report(s.host, differences), differences
}
