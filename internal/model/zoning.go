package model

import (
	"net/netip"
	"slices"
)

// Firewalld is what a network asks of firewalld, on a host where that runs.
type Firewalld struct {
	// Zone is where the containers belong. If it is empty, firewalld decides.
	Zone string `json:"zone,omitempty"`
	// Open means that the configuration says "ingress": "open". An ingress that is
	// open only by default does not overrule firewalld.
	Open bool `json:"open,omitempty"`
}

// Zoning is everything that firewalld should hold. firewalld drops packets in a table of its own,
// where no rule of ours can let them through, so it has to be told about our containers.
type Zoning struct {
	Members []ZoneMember `json:"members,omitempty"`
	// Departed are removed containers that the stock plugin may have put in a zone by address.
	Departed []ZoneMember `json:"departed,omitempty"`
	// Open are the subnets that routed hosts may connect to.
	Open []netip.Prefix `json:"open,omitempty"`
	// Spans are the subnets that the rest of their network, on other hosts, may connect to.
	Spans []Span `json:"clusters,omitempty"`
}

// Equal reports whether both ask for the same.
func (z Zoning) Equal(o Zoning) bool {
	return slices.Equal(z.Members, o.Members) &&
		slices.Equal(z.Departed, o.Departed) &&
		slices.Equal(z.Open, o.Open) &&
		slices.Equal(z.Spans, o.Spans)
}

// ZoneMember is a subnet of containers, or one container, in a zone.
type ZoneMember struct {
	Zone   string       `json:"zone"`
	Prefix netip.Prefix `json:"prefix"`
	// Link is the host's interface to the subnet, if there is just one.
	Link string  `json:"link,omitempty"`
	By   Binding `json:"by"`
}

// Binding is the way in which firewalld recognises a zone's member.
type Binding string

const (
	// ByLink is for a bridge of ours on which every container belongs in the zone. It
	// is the best way, since a source address can be forged.
	ByLink Binding = "link"
	// BySubnet is for any other subnet in which every container belongs in the zone, and that
	// has no address for anyone else.
	BySubnet Binding = "subnet"
	// ByAddress is for the rest. It is never made permanent, because after a reboot
	// the address may be some other machine's.
	ByAddress Binding = "address"
)
