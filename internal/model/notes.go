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

// Owned is what we have asked of the host's links, and must undo once no network needs it.
type Owned struct {
	// Bridges are as we asked for them. Here a bridge's Localnet means that it was we who turned
	// route_localnet on.
	Bridges   []Bridge `json:"bridges,omitempty"`
	HostLinks []string `json:"hostLinks,omitempty"`
	// Localnet names those of Links.Localnet on which it was we who turned route_localnet on.
	Localnet []string `json:"localnet,omitempty"`
	// Filtered names the bridges on which we turned br_netfilter on.
	Filtered []string `json:"filtered,omitempty"`
	// Unreachable are the subnets that we have given an unreachable route.
	Unreachable []netip.Prefix `json:"unreachable,omitempty"`
	// Guarded are the links whose guards we restore: those that a network asks for, and those that
	// a network once asked for, for as long as route_localnet is on there.
	Guarded []LinkPattern `json:"guarded,omitempty"`
	// Occupied names the bridges that no network needs, and that containers are still on.
	Occupied []string `json:"occupied,omitempty"`
}

// AdminChain is what we know of the rules that the operator keeps in an admin chain.
// Each rule is the text that iptables-save prints after the chain's name.
type AdminChain struct {
	Family Family `json:"family"`
	Name   string `json:"name"`
	// Rules were there when the chain was last read.
	Rules []string `json:"rules,omitempty"`
	// Lost are rules that a flush has taken, that are not back, and whose loss the operator has not
	// acknowledged.
	Lost []string `json:"lost,omitempty"`
	// Order holds the rules as they stood before that flush, for as long as any is lost.
	Order []string `json:"order,omitempty"`
}

// SysctlChange is a sysctl of the whole host, or of a link that is not ours, that we have
// changed. Only `reset` turns it back.
type SysctlChange struct {
	Key  string `json:"key"`
	From string `json:"from"`
	To   string `json:"to"`
}
