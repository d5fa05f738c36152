package model

import "net/netip"

// Notes are what the ledger remembers of the host itself, because a flush or our own changes
// would wipe out the evidence.
type Notes struct {
	// Owned and Transit are nil if none have been stored.
	Owned   *Owned
	Transit *TransitNote
	// AdminChains are those in which the operator has rules, or has lost some.
	AdminChains []AdminChain
}

// Unrecorded is the one observation of the containers that run without a record, because stock
// plugins attached them or because their records are lost. A rule or link that the ledger does
// not ask for stays for as long as such a container may need it.
type Unrecorded interface {
	// MayUse reports whether such a container may have an address in prefix. What could not be
	// seen counts as in use.
	MayUse(prefix netip.Prefix) bool
}

// NoUnrecorded is the observation on a host that is proved to be empty.
type NoUnrecorded struct{}

// MayUse implements Unrecorded.
func (NoUnrecorded) MayUse(netip.Prefix) bool { return false }
