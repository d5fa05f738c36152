package model

import "net/netip"

// StaleFlows says which tracked UDP flows one ADD or DEL has made stale.
type StaleFlows struct {
	// Ports are the mappings that have come into force. If Former is set, they are those that have gone.
	Ports Ports `json:"ports"`
	// Former are the addresses of a container that has been removed.
	Former []netip.Addr `json:"former,omitempty"`
	// Senders are those of the Former addresses from which the container may have started flows.
	// Those flows are stale too.
	Senders []netip.Addr `json:"senders,omitempty"`
	// Tag names the ledger's flow markers for the Former addresses, which show that those have no next
	// owner yet. It is empty if there are no markers.
	Tag string `json:"tag,omitempty"`
}
