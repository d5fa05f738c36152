package desired

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Snapshot is the ledger's contents at one moment. Its methods never change it.
type Snapshot struct {
	// Networks are the stored ones, sorted by name.
	Networks   []model.Network
	HostLeases []model.HostLease
	// Attachments are newest first within each phase. One that is Attached may be
	// there as Adding too, while a call adds to it.
	Attachments []*model.Attachment
	// Notes are empty in the fast path's sample of the ledger.
	Notes model.Notes
	// Parts has one for each feature, in the order in which the program lists those.
	Parts []Part
	// Disowned are the networks that this transaction leaves to other plugins. They are not stored.
	Disowned []model.Network
}

// In returns the attachments in any of the phases.
func (s Snapshot) In(phases ...model.Phase) []*model.Attachment {
	inOtherPhase := func(rec *model.Attachment) bool { return !slices.Contains(phases, rec.Phase) }
	return slices.DeleteFunc(slices.Clone(s.Attachments), inOtherPhase)
}

// Find returns the first attachment with this key, or nil.
func (s Snapshot) Find(key model.Key) *model.Attachment {
	for _, rec := range s.Attachments {
		if rec.Key() == key {
			return rec
		}
	}
	return nil
}

// Network returns the stored network of that name, or nil.
func (s Snapshot) Network(name string) *model.Network {
	for i := range s.Networks {
		if s.Networks[i].Name == name {
			return &s.Networks[i]
		}
	}
	return nil
}

// Uses reports whether a container is on the network, or is being added to it.
func (s Snapshot) Uses(network string) bool {
	onNetwork := func(rec *model.Attachment) bool { return rec.Network.Name == network }
	return slices.ContainsFunc(s.In(model.Adding, model.Attached), onNetwork)
}

// InForce returns the stored networks, and then the copies that containers keep.
func (s Snapshot) InForce() []model.Network {
	all := make([]model.Network, 0, len(s.Networks)+len(s.Attachments))
	all = append(all, s.Networks...)
	for _, rec := range s.In(model.Adding, model.Attached) {
		all = append(all, rec.Network)
	}
	return all
}

// accessOf returns who may connect to an attachment.
func (s Snapshot) accessOf(rec *model.Attachment) model.Access {
	if stored := s.Network(rec.Network.Name); stored != nil {
		return stored.Access
	}
	return rec.Network.Access
}

// With returns the snapshot with rec in place of its earlier records. If rec is Adding, an Attached
// record stays beside it, since that container still runs.
func (s Snapshot) With(rec *model.Attachment) Snapshot {
	key := rec.Key()
	s = s.WithoutAttachments(func(old *model.Attachment) bool {
		staysBeside := rec.Phase == model.Adding && old.Phase == model.Attached
		return old.Key() == key && !staysBeside
	})
	firstOlder := slices.IndexFunc(s.Attachments, func(old *model.Attachment) bool { return old.Order < rec.Order })
	if firstOlder < 0 {
		firstOlder = len(s.Attachments)
	}
	s.Attachments = slices.Insert(s.Attachments, firstOlder, rec)
	return s
}

// WithNetwork returns the snapshot with n stored.
func (s Snapshot) WithNetwork(n model.Network) Snapshot {
	s = s.WithoutNetworks(func(old model.Network) bool { return old.Name == n.Name })
	s.Networks = append(s.Networks, n)
	slices.SortFunc(s.Networks, func(a, b model.Network) int { return strings.Compare(a.Name, b.Name) })
	return s
}

// WithoutNetworks returns the snapshot without the stored networks that drop selects.
func (s Snapshot) WithoutNetworks(drop func(model.Network) bool) Snapshot {
	s.Networks = slices.DeleteFunc(slices.Clone(s.Networks), drop)
	return s
}

// WithoutAttachments returns the snapshot without the attachments that drop selects.
func (s Snapshot) WithoutAttachments(drop func(*model.Attachment) bool) Snapshot {
	s.Attachments = slices.DeleteFunc(slices.Clone(s.Attachments), drop)
	return s
}
