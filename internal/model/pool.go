package model

import (
	"math/big"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// Pool is the addresses that one interface plugin's IPAM hands out.
type Pool struct {
	// Dir holds the leases. It is empty unless the IPAM plugin is host-local.
	Dir    string `json:"dir,omitempty"`
	Ranges Ranges `json:"ranges"`
	// Link is the bridge or master, if there is one.
	Link string `json:"link,omitempty"`
	// Routed means that the host is the gateway of the pool's subnets.
	Routed bool `json:"routed,omitempty"`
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

// Range is the addresses from First to Last, which IPAM hands out.
type Range struct {
	Subnet  netip.Prefix `json:"subnet"`
	First   netip.Addr   `json:"first"`
	Last    netip.Addr   `json:"last"`
	Gateway netip.Addr   `json:"gateway"`
}

// Contains reports whether addr is within the range.
func (r Range) Contains(addr netip.Addr) bool {
	return r.First.Compare(addr) <= 0 && addr.Compare(r.Last) <= 0
}

// Overlaps reports whether the ranges share an address.
func (r Range) Overlaps(o Range) bool { return r.Contains(o.First) || o.Contains(r.First) }

// Size returns how many addresses the range can lease. The gateway is not one of them.
func (r Range) Size() *big.Int {
	first := new(big.Int).SetBytes(r.First.AsSlice())
	last := new(big.Int).SetBytes(r.Last.AsSlice())
	distance := new(big.Int).Sub(last, first)
	if r.Contains(r.Gateway) {
		return distance
	}
	return distance.Add(distance, big.NewInt(1))
}
