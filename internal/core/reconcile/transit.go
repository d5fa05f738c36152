package reconcile

import (
	"context"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Turning forwarding on would make the host a router between its own networks. So the transaction
// that is about to do so first notes those networks, and a table of ours keeps them apart.

// transitFailure keeps forwarding off, and so stops every network that needs it.
var transitFailure = model.Failure{Area: model.InLinks, Forwarding: true}

// observeTransit adds to the facts the families that are to stay closed, and returns the note as it
// should be stored now. want are the links that the ledger asks for.
func (c *comparison) observeTransit(ctx context.Context, want model.Links) *model.TransitNote {
	stored := c.Snapshot.Notes.Transit
	note, err := c.transitNote(ctx, stored)
	if err == nil && !note.Allowed {
		note.Closed, err = c.stillClosed(note.Closed, want)
	}
	if err != nil {
		c.transitUnknown = true
		c.Fail(transitFailure, err)
		return stored
	}
	c.facts.Transit = note.Closed
	return &note
}

// transitNote returns the stored note. If that is nil, the kernel's table stands in for it.
func (t *transaction) transitNote(ctx context.Context, stored *model.TransitNote) (model.TransitNote, error) {
	if stored != nil {
		return *stored, nil
	}
	closed, err := nftables.ReadTransit(ctx, &t.nft)
	return model.TransitNote{Closed: closed}, err
}

// stillClosed returns those of the noted families that are forwarded, and any whose forwarding this
// transaction is about to turn on.
func (t *transaction) stillClosed(noted []model.Transit, want model.Links) (closed []model.Transit, err error) {
	for _, family := range model.Families {
		at := slices.IndexFunc(noted, func(c model.Transit) bool { return c.Family == family })
		on := hostnet.Forwards(family)
		turningOn := !on && hostnet.NeedsForwarding(want, family)
		switch {
		case at >= 0 && (on || turningOn):
			closed = append(closed, noted[at])
		case turningOn && !t.looksOnly:
			transit, err := hostnet.ObserveTransit(family)
			if err != nil {
				return nil, fmt.Errorf("list the host's networks: %w", err)
			}
			closed = append(closed, transit)
		}
	}
	return closed, nil
}

// syncTransit makes the table match the rules, and removes it if they close nothing.
func (t *transaction) syncTransit(ctx context.Context, want model.Rules) model.Report {
	tables := Tables{Prefix: nftables.TransitTableName, Want: nftables.TransitTables(want), Failure: transitFailure}
	report := t.sync(ctx, tableSyncer{t.Host, tables})
	switch err := report.Err(); {
	case nft.Absent(err):
		// The iptables backend runs on kernels that cannot hold the table. doctor reports it as missing.
		t.Log.Warn("the host forwards between all of its networks; closing them needs nftables and Linux 5.1", "error", err)
		return model.Report{}
	case len(report.Drift) == 0 && len(tables.Want) == 0:
		return model.Report{} // no network depends on reading a table that none needs
	}
	return report
}
