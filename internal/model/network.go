package model

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/pkg/chain"
)

// Network is a configuration with the host's facts filled in: what its
// attachments share.
//
// The ledger stores the latest one of each name. Each attachment also keeps that
// of its own ADD, so an edit reaches only later containers. Access is the
// exception: the stored network's holds for all of them.
//
// Revision hashes the names and the order of these fields too. A new field needs omitzero, or every
// network would get another revision.
type Network struct {
	Name    string
	Backend Backend
	Access  Access
	// RefusePorts means that an ADD fails if another container has one of its ports.
	RefusePorts bool
	Chains      []SharedChains
	// Subnets do not have the network's Access applied. In an attachment's copy they are those in
	// which it has an address.
	Subnets []Subnet
	Links   Links
	Pools   []Pool
	// Guarded are the links that lead to its containers, each of which needs a Guard. It is nil, not
	// empty, if the release that stored the network did not say.
	Guarded   []LinkPattern `json:",omitzero"`
	Firewalld Firewalld     `json:",omitzero"`
	// Spans are the ranges that hold the subnets of all hosts. They are nil for a network that ends at this one.
	Spans []netip.Prefix `json:",omitzero"`
	// Nameserver is nil unless the host answers the containers' DNS queries.
	Nameserver *Nameserver `json:",omitzero"`
	// Virtual are ranges that no link has, and whose addresses a feature translates for the network's containers.
	Virtual []netip.Prefix `json:",omitzero"`
	// Note belongs to a caller that has put the configuration together itself. The core only stores it.
	Note json.RawMessage
}

// Revision returns a hash of everything in the network but its Access.
func (n Network) Revision() string {
	n.Access = Access{}
	text, _ := json.Marshal(n) // every field can be encoded
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8])
}

// SameRevision reports whether both differ in nothing but their Access.
func (n Network) SameRevision(o Network) bool {
	n.Access = o.Access
	// DeepEqual is much cheaper than two hashes, but it tells an empty list from a nil one.
	return reflect.DeepEqual(n, o) || n.Revision() == o.Revision()
}

// PoolSubnets returns the subnet of each range of each pool.
func (n Network) PoolSubnets() (subnets []netip.Prefix) {
	for _, pool := range n.Pools {
		for _, r := range pool.Ranges {
			subnets = append(subnets, r.Subnet)
		}
	}
	return subnets
}

// Serves reports whether the network has rules for a family.
func (n Network) Serves(family Family) bool {
	return slices.ContainsFunc(n.Chains, func(c SharedChains) bool { return c.Family == family })
}

// HostLinkPrefix begins the name of every host-side link.
const HostLinkPrefix = "nbh-"

// HostLink returns the host-side link of that name, or nil.
func (n Network) HostLink(name string) *HostLink {
	for i := range n.Links.HostLinks {
		if n.Links.HostLinks[i].Name == name {
			return &n.Links.HostLinks[i]
		}
	}
	return nil
}

// HostLease is a host-side link and the lease of its addresses. It is stored
// before the lease is taken.
type HostLease struct {
	Link HostLink `json:"link"`
	// Owner is the container ID under which the host holds the lease.
	Owner string `json:"owner"`
	// IPAM is the call that leased the addresses. It is nil if the conflist gives them.
	IPAM       *chain.Step `json:"ipam,omitempty"`
	CNIVersion string      `json:"cniVersion"`
	LeaseDir   string      `json:"leaseDir,omitempty"`
	// Releasing means that the link must go, and that its lease is still to be freed.
	Releasing bool `json:"releasing,omitempty"`
}
