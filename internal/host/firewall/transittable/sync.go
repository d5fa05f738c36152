package transittable

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

// Diff reports what Apply would change, and changes nothing.
func Diff(ctx context.Context, conn *nftables.Conn, want model.Rules) ([]model.Drift, error) {
	drift, _, err := diff(ctx, conn, want)
	return drift, err
}

// Apply makes the table match want.Transit, and removes it if that is empty.
func Apply(ctx context.Context, conn *nftables.Conn, want model.Rules) ([]model.Drift, error) {
	drift, difference, err := diff(ctx, conn, want)
	if err == nil {
		_, err = conn.Mend(ctx, difference)
	}
	return drift, err
}

func diff(ctx context.Context, conn *nftables.Conn, want model.Rules) (drift []model.Drift, d nftables.Difference, err error) {
	have, err := conn.ReadTable(ctx, table)
	if err != nil && len(want.Transit) > 0 {
		return nil, d, fmt.Errorf("read nftables table %s: %w", Name, err)
	}
	note := func(kind model.DriftKind, what string) {
		drift = append(drift, model.Drift{Kind: kind, What: what + Name})
	}
	if len(want.Transit) == 0 {
		if have.Exists() {
			note(model.Stale, "nftables table ")
			d = nftables.Deletion(table)
		}
		return drift, d, nil
	}
	d = tableOf(want).DifferenceFrom(have)
	switch {
	case d.Rebuilt:
		note(model.Missing, "nftables table ")
	case !d.Empty():
		note(model.Missing, "nftables rules in ")
	}
	return drift, d, nil
}

// Read returns what the kernel's table closes, for a ledger that has lost its note.
func Read(ctx context.Context, conn *nftables.Conn) (closed []model.Transit, err error) {
	have, err := conn.ReadTable(ctx, table)
	if nftables.Absent(err) {
		return nil, nil
	}
	for _, f := range nftexpr.Families() {
		transit := model.Transit{
			Family: model.Family(f), Links: linksIn(have, f.Set(setLinks)),
			Bridges: linksIn(have, f.Set(setBridges)), Forwarding: linksIn(have, f.Set(setForwarding)),
		}
		if have.HasSet(f.Set(setLinks)) {
			closed = append(closed, transit)
		}
	}
	return closed, err
}

// linksIn returns the name with which each element of a set begins.
func linksIn(have nftables.KernelTable, set string) (names []string) {
	for _, e := range have.Elements {
		if e.Set == set {
			names = append(names, unix.ByteSliceToString([]byte(e.Key)))
		}
	}
	return names
}
