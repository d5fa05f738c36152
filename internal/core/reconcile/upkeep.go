package reconcile

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// The edits in this file serve `repair`, `gc` and the notes that a call leaves in a record. No
// failure on the host stops one: whoever makes it reads the Outcome.

// upkeep has the methods that those edits share.
type upkeep struct{}

func (upkeep) Requires(ledger.Store) Requirements                            { return Requirements{Depth: Whole} }
func (upkeep) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot { return s }
func (upkeep) StoppedBy(model.Failure) bool                                  { return false }

// CompareThoroughly changes nothing, and has its transaction run at the depth Thorough.
type CompareThoroughly struct{ upkeep }

// Requires implements Edit.
func (CompareThoroughly) Requires(ledger.Store) Requirements { return Requirements{Depth: Thorough} }

// DiscardDamaged deletes an attachment's damaged records. It needs the attachment's lock.
type DiscardDamaged struct {
	upkeep
	Key model.Key
}

// AllowTransit lets the host forward between its own networks, until the next boot.
type AllowTransit struct{ upkeep }

// Apply implements Edit.
func (AllowTransit) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	s.Notes.Transit = &model.TransitNote{Allowed: true}
	return s
}

// GiveUpAdminRules gives up the operator's rules that a flush took and that cannot be put back, so
// that the containers' traffic is forwarded again.
type GiveUpAdminRules struct{ upkeep }

// Apply implements Edit.
func (GiveUpAdminRules) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	chains := slices.Clone(s.Notes.AdminChains)
	for i := range chains {
		chains[i].Lost = nil
		chains[i].Order = nil
	}
	s.Notes.AdminChains = chains
	return s
}

// Annotate changes what a ready record says besides its needs, such as its warnings. It does
// nothing if there is no such record.
func (h *Host) Annotate(ctx context.Context, key model.Key, change func(*model.Attachment)) error {
	_, err := h.Update(ctx, annotation{key: key, change: change})
	return err
}

type annotation struct {
	upkeep
	key    model.Key
	change func(*model.Attachment)
}

func (e annotation) Requires(ledger.Store) Requirements {
	return Requirements{Depth: RecordsOnly, Keys: []model.Key{e.key}}
}

func (e annotation) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	old := s.Find(e.key)
	if old == nil {
		return s
	}
	rec := old.In(old.Phase)
	e.change(rec)
	return s.With(rec)
}
