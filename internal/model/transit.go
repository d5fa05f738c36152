package model

// Transit is the traffic of one family between the host's own networks. The host did not
// forward it before we turned forwarding on, and so it still does not.
type Transit struct {
	Family Family `json:"family"`
	// Links are those that led to the host's networks at that moment.
	Links []string `json:"links"`
	// Bridges are among the Links. Frames that only cross one of them are not forwarded,
	// but br_netfilter makes it look so.
	Bridges []string `json:"bridges,omitempty"`
	// Forwarding are the Links whose own forwarding sysctl was on, so that whatever came in
	// through them was forwarded already.
	Forwarding []string `json:"forwarding,omitempty"`
}

// TransitNote is what the ledger keeps about transit until the next boot.
type TransitNote struct {
	// Closed has an entry for each family whose forwarding we turned on.
	Closed []Transit `json:"closed,omitempty"`
	// Allowed means that the operator wants the host to be a router.
	Allowed bool `json:"allowed,omitempty"`
}
