package reconcile

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Turning forwarding on would make the host a router between its own networks. So the
// transaction that is about to do so first notes those networks, and its rules keep them apart.

// closedTransit returns the families that are to stay closed. With store, it adds any whose
// forwarding want is about to turn on, and keeps the ledger's note up to date.
func (t *tx) closedTransit(ctx context.Context, want model.Links, store bool) ([]model.Transit, error) {
	stored := t.Store.Transit()
	note, err := t.transitNote(ctx, stored)
	if err != nil {
		return nil, err
	}

	var closed []model.Transit
	for _, family := range model.Families {
		at := slices.IndexFunc(note.Closed, func(c model.Transit) bool { return c.Family == family })
		on := hostnet.Forwards(family)
		turningOn := !on && hostnet.NeedsForwarding(want, family)
		switch {
		case note.Allowed:
		case at >= 0 && (on || turningOn):
			closed = append(closed, note.Closed[at])
		case turningOn && store:
			transit, err := hostnet.ObserveTransit(family)
			if err != nil {
				return note.Closed, fmt.Errorf("list the host's networks: %w", err)
			}
			closed = append(closed, transit)
		}
	}

	note.Closed = closed
	if store && (stored == nil || !reflect.DeepEqual(note, *stored)) {
		// The table itself can stand in for the note, until a flush.
		t.Tolerate("cannot note the host's networks", t.Store.PutTransit(note))
	}
	return closed, nil
}

// transitNote returns the stored note, or if that is nil what the kernel's table tells.
func (t *tx) transitNote(ctx context.Context, stored *model.TransitNote) (model.TransitNote, error) {
	if stored != nil {
		return *stored, nil
	}
	closed, err := nftables.ReadTransit(ctx, &t.nft)
	return model.TransitNote{Closed: closed}, err
}

// syncTransit makes the table match want, unless it is to be left alone.
func (t *tx) syncTransit(ctx context.Context, out *Outcome, want model.Rules, sync syncers) []model.Drift {
	if out.leaveTransit {
		return nil
	}
	drift, err := sync.transit(ctx, &t.nft, want)
	if nft.Absent(err) {
		// The iptables backend runs on kernels that cannot hold the table. doctor reports it as missing.
		t.Log.Warn("the host forwards between all of its networks; closing them needs nftables and Linux 5.1", "error", err)
		drift, err = nil, nil
	}
	out.transitErr = err
	return drift
}

// AllowTransit has the next transaction let the host forward between its own networks, until
// the next boot.
func (h *Host) AllowTransit(ctx context.Context) error {
	if err := h.Store.Create(); err != nil {
		return err
	}
	return h.locked(ctx, func() error { return h.Store.PutTransit(model.TransitNote{Allowed: true}) })
}
