package reconcile

import (
	"errors"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Contents is what the ledger holds, with each container judged alive or dead.
type Contents struct {
	desired.Snapshot
	// Pending have a call under way, or one that died.
	Pending []*model.Attachment
	// Damaged are the ready records that cannot be read.
	Damaged []model.Key
}

// Contents reads the ledger at the depth Local. It takes no lock, and changes nothing.
func (h *Host) Contents() (Contents, error) { return h.read(Local, nil) }

// WholeContents is Contents with the containers of other hosts, which may be many.
func (h *Host) WholeContents() (Contents, error) { return h.read(Whole, nil) }

// read returns as much as it can despite an error.
func (h *Host) read(depth Depth, edits []Edit) (Contents, error) {
	// An ADD's record is ready before it stops being pending, so in this order a reader without
	// the host lock does not miss it.
	pending, _, pendingErr := h.Store.All(ledger.Pending)
	ready, damaged, readyErr := h.Store.All(ledger.Ready)
	s, sharedErr := h.readShared(depth, edits)
	for _, rec := range ready {
		if liveness.Of(rec) == liveness.Gone {
			rec.Phase = model.Dead
		}
	}
	s.Attachments = slices.Concat(ready, h.inEffect(pending))
	s.Notes = h.Store.Notes()
	return Contents{Snapshot: s, Pending: pending, Damaged: damaged}, errors.Join(sharedErr, pendingErr, readyErr)
}

// inEffect returns the pending records that bear on the desired state: an ADD only while its
// process lives, and a DEL only once its record has left the Ready folder.
func (h *Host) inEffect(pending []*model.Attachment) []*model.Attachment {
	return slices.DeleteFunc(slices.Clone(pending), func(rec *model.Attachment) bool {
		if rec.Phase == model.Adding {
			return !h.held[rec.Key()] && !ledger.Held(h.Store.AttachmentLock(rec.Key()))
		}
		return h.Store.Has(ledger.Ready, rec.Key())
	})
}

// readShared returns the networks, the host-side links and the features' parts.
func (h *Host) readShared(depth Depth, edits []Edit) (s desired.Snapshot, err error) {
	s.Networks, err = h.Store.Networks()
	leases, leasesErr := h.Store.HostLeases()
	err = errors.Join(err, leasesErr)
	for _, l := range leases {
		// If the parent is gone, so are the containers' links, and ours cannot be made.
		if parent, err := rtnl.Host.LinkNamed(l.Link.Parent); parent != nil || err != nil {
			s.HostLeases = append(s.HostLeases, l)
		}
	}
	for _, feature := range h.Features {
		part, loadErr := feature.Load(h, depth, edits)
		err = errors.Join(err, loadErr)
		s.Parts = append(s.Parts, part)
	}
	return s, err
}
