package reconcile

import (
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/helper"
)

// UseHelper lets the call leave waits for the kernel to a helper process. End the call
// with Finish.
func (h *Host) UseHelper() {
	if h.Helper == nil {
		h.Helper = helper.New(h.Store)
	}
}

// Backlog returns where to leave stale flows, or nil if there is no helper.
func (h *Host) Backlog() flows.Backlog {
	if h.Helper == nil {
		return nil
	}
	return h.Store.PutStaleFlows
}

// StartHelper starts the helper now if Finish would. It is for a call that has to wait anyway.
func (h *Host) StartHelper() {
	if h.Helper != nil && h.Store.BacklogUnattended() {
		h.Helper.StartForBacklog()
	}
}

// Finish ends a call. It makes sure that somebody deletes the stale flows in the backlog, whether
// this call has left them there or a helper was killed before it got to them.
func (h *Host) Finish() {
	h.nft.HandOver(h.Helper.Keep)
	if h.Store.BacklogUnattended() {
		started := h.Helper.StartForBacklog()
		if !started {
			h.Tolerate("cannot clear stale UDP flows", h.Store.WorkOffBacklog(0, flows.Evict))
		}
	}
	h.Helper.Release()
}

// closeRuleset ends a transaction's use of nftables. With a helper, Finish does.
func (h *Host) closeRuleset() {
	if h.Helper == nil {
		h.nft.Close()
	}
}
