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

// Contents is what the ledger knows, and who of it lives.
type Contents struct {
	desired.Snapshot
	// Pending have a call under way, or one that died.
	Pending []*model.Attachment
	// Damaged are the ready records that cannot be read.
	Damaged []model.Key
}

// Contents reads the whole ledger. It changes nothing.
func (h *Host) Contents() (r Contents, err error) {
	// An ADD's record is ready before it stops being pending, so in this order a
	// reader without the host lock does not miss it.
	pending, _, pendingErr := h.Store.All(ledger.Pending)
	ready, damaged, readyErr := h.Store.All(ledger.Ready)
	r.Snapshot, err = h.readShared()
	r.Pending, r.Damaged = pending, damaged
	for _, rec := range ready {
		if liveness.Of(rec) == liveness.Gone {
			rec.Phase = model.Dead
		}
	}
	r.Attachments = slices.Concat(ready, h.inEffect(pending))
	r.Meshes = h.meshes()
	r.Snapshot = h.withPublications(r.Snapshot)
	return r, errors.Join(err, pendingErr, readyErr)
}

// inEffect returns the pending records that bear on the desired state: an ADD only
// while its process lives, and a DEL only once it has left the Ready folder.
func (h *Host) inEffect(pending []*model.Attachment) []*model.Attachment {
	return slices.DeleteFunc(slices.Clone(pending), func(rec *model.Attachment) bool {
		if rec.Phase == model.Adding {
			return !h.held[rec.Key()] && !ledger.Held(h.Store.AttachmentLock(rec.Key()))
		}
		return h.Store.Has(ledger.Ready, rec.Key())
	})
}

// readShared returns the ledger without its attachments.
func (h *Host) readShared() (s desired.Snapshot, err error) {
	s.Networks, err = h.Store.Networks()
	domains, domainsErr := h.Store.Domains()
	s.Domains, err = domains, errors.Join(err, domainsErr)
	leases, leasesErr := h.Store.HostLeases()
	for _, l := range leases {
		// If the parent is gone, so are the containers' links, and ours cannot be made.
		if parent, err := rtnl.Host.LinkNamed(l.Link.Parent); parent != nil || err != nil {
			s.HostLeases = append(s.HostLeases, l)
		}
	}
	return s, errors.Join(err, leasesErr)
}
