package model

import "net/netip"

// StaleFlows says which tracked UDP flows one ADD or DEL has made stale.
type StaleFlows struct {
	// Ports are the mappings that have come into force, or with Former those that have gone.
	Ports Ports `json:"ports"`
	// Former are the addresses of a container that has been removed. The flows that
	// it started from those of them in Senders are stale too.
	Former  []netip.Addr `json:"former,omitempty"`
	Senders []netip.Addr `json:"senders,omitempty"`
	// Tag names the ledger's notes that the Former addresses have no next owner yet. It is
	// empty if there are none.
	Tag string `json:"tag,omitempty"`
}
