package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/clustertable"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// PolicyReport is what the comparisons of the policy tables have found.
type PolicyReport struct {
	tables.Findings
	Orphans tables.Orphans
}

// merge replaces the report by a later one, but keeps what it says about connections.
func (r *PolicyReport) merge(later PolicyReport) {
	later.Left = slices.Concat(r.Left, later.Left)
	later.Outdated = r.Outdated || later.Outdated
	*r = later
}

// tables compares the tables whose names start with prefix, and mends them if s does.
func (s syncers) tables(ctx context.Context, conn *nft.Conn, prefix string, want []nft.Table) ([]nft.Difference, error) {
	differences, err := conn.Compare(ctx, prefix, want)
	if err == nil && s.mends {
		_, err = conn.Write(ctx, differences...)
	}
	return differences, err
}

func (s syncers) policy(ctx context.Context, conn *nft.Conn, want model.Rules) (PolicyReport, error) {
	orphans, err := tables.ObserveOrphans(ctx, conn, want.Policies, slices.Concat(want.Recorded, want.Members))
	if err != nil {
		return PolicyReport{}, err
	}
	differences, err := s.tables(ctx, conn, tables.TablePrefix, tables.Of(want.Policies, orphans))
	findings := tables.Explain(want.Policies, orphans, differences)
	findings.Outdated = findings.Outdated || len(findings.Demoted) > 0
	return PolicyReport{findings, orphans}, err
}

func (s syncers) cluster(ctx context.Context, conn *nft.Conn, want []model.Mesh) ([]model.Drift, error) {
	differences, err := s.tables(ctx, conn, clustertable.TablePrefix, clustertable.Of(want))
	if nft.Absent(err) {
		err = fmt.Errorf("cluster networks need nftables: %w", err)
	}
	return nft.Describe(differences), err
}

func (s syncers) transit(ctx context.Context, conn *nft.Conn, want model.Rules) ([]model.Drift, error) {
	differences, err := s.tables(ctx, conn, nftables.TransitTableName, nftables.TransitTables(want))
	return nft.Describe(differences), err
}

// updateElements changes tables that are known to be as before, without reading them.
func (t *tx) updateElements(ctx context.Context, before, after []nft.Table) (_ []nft.Difference, commits uint32, err error) {
	differences, onlyElements := nft.Between(before, after)
	if !onlyElements {
		return nil, 0, errors.New("more than the tables' elements change")
	}
	commits, err = t.nft.Write(ctx, differences...)
	return differences, commits, err
}

func policyTables(domains []model.Domain) []nft.Table { return tables.Of(domains, tables.Orphans{}) }
