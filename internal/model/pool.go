package model

import (
	"math/big"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// Pool is the addresses of one interface plugin.
type Pool struct {
	// Dir holds the leases. It is empty unless the IPAM plugin is host-local.
	Dir    string `json:"dir,omitempty"`
	Ranges Ranges `json:"ranges"`
	// Link is the bridge or master, if there is one.
	Link   string `json:"link,omitempty"`
	Routed bool   `json:"routed,omitempty"`
}

// Ranges is all that an IPAM plugin can hand out.
type Ranges []Range

// CanLease reports whether addr is within one of the ranges.
func (rs Ranges) CanLease(addr netip.Addr) bool {
	return slices.ContainsFunc(rs, func(r Range) bool { return r.Contains(addr) })
}

// Covers reports whether addr is within one of the ranges' subnets.
func (rs Ranges) Covers(addr netip.Addr) bool {
	return slices.ContainsFunc(rs, func(r Range) bool { return r.Subnet.Contains(addr) })
}

// TakeAllOf reports whether the ranges and their gateways leave no address of subnet to
// another machine.
func (rs Ranges) TakeAllOf(subnet netip.Prefix) bool {
	var taken netipx.IPSetBuilder
	taken.Add(subnet.Addr())
	taken.Add(netipx.PrefixLastIP(subnet))
	for _, r := range rs {
		taken.AddRange(netipx.IPRangeFrom(r.First, r.Last))
		taken.Add(r.Gateway)
	}
	set, _ := taken.IPSet() // it leaves out what is not valid
	return set.ContainsPrefix(subnet)
}

// Range is a span of addresses that IPAM hands out.
type Range struct {
	Subnet  netip.Prefix `json:"subnet"`
	First   netip.Addr   `json:"first"`
	Last    netip.Addr   `json:"last"`
	Gateway netip.Addr   `json:"gateway"`
}

// Contains reports whether addr is within the span.
func (r Range) Contains(addr netip.Addr) bool {
	return r.First.Compare(addr) <= 0 && addr.Compare(r.Last) <= 0
}

// Overlaps reports whether the spans share an address.
func (r Range) Overlaps(o Range) bool { return r.Contains(o.First) || o.Contains(r.First) }

// Size returns how many addresses the range can lease.
func (r Range) Size() *big.Int {
	size := new(big.Int).Sub(new(big.Int).SetBytes(r.Last.AsSlice()), new(big.Int).SetBytes(r.First.AsSlice()))
	if r.Contains(r.Gateway) {
		return size
	}
	return size.Add(size, big.NewInt(1))
}
