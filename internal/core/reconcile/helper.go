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

// StartHelper starts the process now if Finish would, for a call with time on its hands.
func (h *Host) StartHelper() {
	if h.Helper != nil && h.Store.BacklogUnattended() {
		h.Helper.StartForBacklog()
	}
}

// Finish sees to the backlog of stale flows: this call's, or that of a killed helper.
func (h *Host) Finish() {
	h.nft.HandOver(h.Helper.Keep)
	if h.Store.BacklogUnattended() && !h.Helper.StartForBacklog() {
		h.Tolerate("cannot clear stale UDP flows", h.Store.WorkOffBacklog(0, flows.Evict))
	}
	h.Helper.Release()
}

// closeRuleset ends a transaction's use of nftables. With a helper, Finish does.
func (h *Host) closeRuleset() {
	if h.Helper == nil {
		h.nft.Close()
	}
}
