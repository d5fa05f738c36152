package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Backend is the firewall.Backend of this backend.
type Backend struct{ Conn *nft.Conn }

// Diff implements firewall.Backend.
func (s Backend) Diff(ctx context.Context, want firewall.Target) (firewall.Findings, error) {
	report, _, err := s.compare(ctx, want)
	return report, err
}

// Apply implements firewall.Backend. It removes our table once nothing needs it,
// and what stock plugins wrote in nftables for removed containers.
func (s Backend) Apply(ctx context.Context, want firewall.Target) (firewall.Findings, error) {
	report, differences, err := s.compare(ctx, want)
	if err == nil {
		_, err = s.Conn.Write(ctx, differences...)
	}
	return report, err
}

func (s Backend) compare(ctx context.Context, want firewall.Target) (report firewall.Findings, differences []nft.Difference, err error) {
	layout, err := design{want}.Build()
	if err != nil {
		return report, nil, err
	}
	// Only our own chains and maps are read, so any that an operator has added stay.
	have, err := s.Conn.ReadParts(ctx, nft.Inet(TableName), layout)
	if err == nil {
		differences, err = s.stockDeletions(ctx, &report, want.Removals)
	}
	var moves []nft.Difference
	if err == nil && have.Misplaces(layout.Chains[slices.IndexFunc(layout.Chains, isLoopback)]) {
		moves = make([]nft.Difference, 1)
		moves[0], layout, have, err = s.moveLoopback(ctx, want, have)
		report.Note(model.Stale, "nftables rules in "+TableName+"/"+chainLoopback)
	}
	if err != nil {
		if required(want.Rules) || ctx.Err() != nil {
			return firewall.Findings{}, nil, errors.Join(fmt.Errorf("list nftables: %w", err), context.Cause(ctx))
		}
		return firewall.Findings{Unread: !nft.Absent(err)}, nil, nil
	}

	table := nft.Table{TableID: nft.Inet(TableName)}
	table.Elements = withOrphanPorts(&report, have.Elements, want)
	table.Design = withOrphanRules(&report, layout, have, want)
	hasOrphans := len(report.Orphans)+len(report.OrphanGuards) > 0
	switch {
	case required(want.Rules) || len(table.Elements) > 0 || hasOrphans:
		d, err := table.DifferenceFrom(have)
		if err != nil {
			return report, nil, err
		}
		noteDifference(&report, d, have)
		differences = slices.Concat(differences, moves, []nft.Difference{d})
	case have.Exists:
		report.Note(model.Stale, "nftables table "+TableName)
		report.Rewired = targetsOf(have.Elements)
		differences = append(differences, nft.Deletion(table.TableID))
	}
	return report, differences, nil
}

// noteDifference words a difference, and says which flows it may have sent the wrong way.
func noteDifference(report *firewall.Findings, d nft.Difference, have nft.KernelTable) {
	if d.Rebuilt || d.Incomplete {
		report.Note(model.Missing, "nftables table "+TableName)
		report.Flushed = true
	} else {
		for _, c := range d.Chains {
			noteChain(report, c, len(have.Rules[c.Name]))
		}
	}
	if have.Dormant {
		report.Rewired = targetsOf(d.Want)
	}
	notePorts(report, model.Stale, d.Stale)
	notePorts(report, model.Missing, d.Missing)
}

// noteChain takes the number of rules that are present in the chain.
func noteChain(report *firewall.Findings, c nft.ChainDifference, present int) {
	what := "nftables rules in " + TableName + "/" + c.Name
	if present > len(c.Rules) {
		report.Note(model.Stale, what)
		return
	}
	report.Note(model.Missing, what)
	if len(c.Replaced) == 0 {
		report.Flushed = true
	}
}

func notePorts(report *firewall.Findings, kind model.DriftKind, changed []nft.Element) {
	targets := targetsOf(changed)
	for _, addr := range targets {
		report.Note(kind, fmt.Sprintf("nftables port mappings to %s", addr))
	}
	if len(targets) == 0 && len(changed) > 0 {
		report.Note(kind, "nftables port mappings in "+TableName)
	}
	report.Rewired = append(report.Rewired, targets...)
}
