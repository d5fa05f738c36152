// Package clustertable keeps one nftables table for each cluster network, whichever backend
// the network has. The table admits the tunnel's packets from peers only, drops forged
// sources in the ranges, and keeps addresses from being masqueraded between nodes.
package clustertable

import (
	"context"
	"fmt"
	"slices"
	"strings"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/model"
)

// TablePrefix starts the name of every such table.
const TablePrefix = nftables.TableName + "_cluster_"

// TableName returns the name of a network's table, in the inet family.
func TableName(network string) string { return TablePrefix + model.ShortName(network) }

// Diff reports what Apply would change, and changes nothing.
func Diff(ctx context.Context, conn *nftables.Conn, want []model.Mesh) ([]model.Drift, error) {
	drift, _, err := diff(ctx, conn, want)
	return drift, err
}

// Apply changes every table in one transaction.
func Apply(ctx context.Context, conn *nftables.Conn, want []model.Mesh) ([]model.Drift, error) {
	drift, differences, err := diff(ctx, conn, want)
	if err == nil {
		_, err = conn.Mend(ctx, differences...)
	}
	return drift, err
}

// UpdatePeers changes a table that is known to match before, without reading it.
func UpdatePeers(ctx context.Context, conn *nftables.Conn, before, after model.Mesh) (commits uint32, err error) {
	table := tableOf(after)
	return conn.Mend(ctx, nftables.ElementChange(table.Table, tableOf(before).Elements, table.Elements))
}

func diff(ctx context.Context, conn *nftables.Conn, want []model.Mesh) (drift []model.Drift, differences []nftables.Difference, err error) {
	tables, err := conn.Tables(ctx, nft.TableFamilyINet)
	if err != nil && len(want) == 0 && nftables.Absent(err) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, fmt.Errorf("list the tables of cluster networks, which need nftables: %w", err)
	}
	note := func(kind model.DriftKind, what string) { drift = append(drift, model.Drift{Kind: kind, What: what}) }
	for _, t := range tables {
		if strings.HasPrefix(t.Name, TablePrefix) && !slices.ContainsFunc(want, func(m model.Mesh) bool { return TableName(m.Network) == t.Name }) {
			note(model.Stale, "nftables table "+t.Name)
			differences = append(differences, nftables.Deletion(t))
		}
	}
	for _, m := range want {
		table := tableOf(m)
		have, err := conn.ReadTable(ctx, table.Table)
		if err != nil {
			return nil, nil, fmt.Errorf("read nftables table %s: %w", table.Name, err)
		}
		d := table.DifferenceFrom(have)
		switch differences = append(differences, d); {
		case d.Rebuilt:
			note(model.Missing, "nftables table "+table.Name)
		case d.Rewritten():
			note(model.Stale, "nftables rules in "+table.Name)
		case len(d.Stale) > 0:
			note(model.Stale, "peers in nftables table "+table.Name)
		case len(d.Missing) > 0:
			note(model.Missing, "peers in nftables table "+table.Name)
		}
	}
	return drift, differences, nil
}
