package model

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/pkg/portmap"
)

// Backend is a way to write rules.
type Backend string

// The values of the backend key.
const (
	IPTables Backend = "iptables"
	NFTables Backend = "nftables"
)

// Rules is everything that the firewall should hold.
type Rules struct {
	Chains  []SharedChains
	Subnets []Subnet
	// Joined are groups of subnets whose containers may connect straight to each other, although
	// the subnets are private.
	Joined         [][]netip.Prefix
	LoopbackGuards []LoopbackGuard
	// Transit is the traffic to keep from being forwarded. It has a table of its own, and is empty
	// unless it was we who turned forwarding on.
	Transit []Transit
	// PortSets are ordered newest first: the first to name a port gets it.
	PortSets []PortSet
	// Exemptions come before all port sets.
	Exemptions []Exemption
	// Removals are containers whose rules must go, whoever wrote them.
	Removals []Removal
	// Recorded are the addresses of all attachments that have a record, whether live, dead or
	// being removed.
	Recorded []netip.Addr
	// Unrecorded says which rules of ours stay although nothing above asks for them. If it is nil,
	// nobody has looked for containers without a record, and so all of those rules stay.
	Unrecorded Unrecorded
	// Holders maps each address of a live attachment to its container's ID. Another container's
	// stock rules for it are stale.
	Holders map[netip.Addr]string
	// Adding are the IDs of containers with a call under way. Their stock rules are never taken for stale.
	Adding []string
}

// Shared returns the rules that all containers share. Anything that takes a whole rule, even for one
// container, counts as shared, since the order of rules matters.
func (r Rules) Shared() Rules {
	return Rules{
		Chains:         r.Chains,
		Subnets:        r.Subnets,
		Joined:         r.Joined,
		LoopbackGuards: r.LoopbackGuards,
		Exemptions:     r.Exemptions,
	}
}

// Uses reports whether a network relies on a backend in any of the families.
func (r Rules) Uses(backend Backend, families ...Family) bool {
	return slices.ContainsFunc(r.Chains, func(c SharedChains) bool {
		return c.Backend == backend && slices.Contains(families, c.Family)
	})
}

// SharedChains is what a network needs in one family before its first container.
type SharedChains struct {
	Backend Backend `json:"backend"`
	Family  Family  `json:"family"`
	// MarkBit is the bit of the packet mark that asks for masquerading, as portmap's markMasqBit.
	MarkBit int `json:"markBit"`
	// AdminChain is the operator's chain, consulted before our accepts, if any.
	AdminChain string `json:"adminChain"`
}

// Removal is a container that is being deleted or is dead.
type Removal struct {
	Owner portmap.Owner
	// Stock means that stock plugins may have written masquerade rules for the
	// owner, and forward rules for Addrs.
	Stock bool
	Addrs []netip.Addr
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
