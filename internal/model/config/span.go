package config

import (
	"maps"
	"net/netip"
	"slices"
)

// A network may span several hosts, each of which has one subnet of its ranges. Its conflist is
// the same on all of them, so the bridge or ptp entry may leave its addresses open, to be filled in
// with those of the host.

// leavesRangesOpen reports whether an entry is a bridge or ptp whose host-local names no addresses.
func leavesRangesOpen(entry Object) bool {
	ipam := entry.Nested("ipam") // a fault in it is reported when the entry is read
	namesAddrs := ipam.Has("ranges") || ipam.Has("subnet")
	return makesVeth(entry.Type()) && ipam.Type() == HostLocal && !namesAddrs
}

// withSubnets returns the entry with these ranges, and with default routes unless it has routes.
func withSubnets(entry Object, subnets []netip.Prefix) Object {
	ipam := entry.Nested("ipam")
	made := HostLocalOn(subnets)
	Set(ipam, "ranges", made["ranges"])
	if !ipam.Has("routes") {
		Set(ipam, "routes", made["routes"])
	}
	entry = maps.Clone(entry)
	Set(entry, "ipam", ipam)
	return entry
}

// FixedSubnets returns the subnets that the VethEntry of a network with Spans names itself, IPv4
// first. It returns nil if the entry leaves them open.
func (n *Network) FixedSubnets() (subnets []netip.Prefix) {
	entry := n.VethEntry()
	if entry == nil || entry.openRanges {
		return nil
	}
	for _, r := range entry.Link.IPAM.Ranges {
		subnets = append(subnets, r.Subnet)
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// OnSubnets returns a copy of a network with Spans, as it is on the host that has these subnets.
// With none it has no addresses to give, though its delegates can still serve a DEL.
func (n *Network) OnSubnets(subnets []netip.Prefix) (*Network, error) {
	local := *n
	local.Delegates = slices.Clone(n.Delegates)
	entry := local.VethEntry()
	if !entry.openRanges {
		return &local, nil
	}
	if len(subnets) == 0 {
		link := *entry.Link
		link.IPAM.Ranges = nil
		entry.Link = &link
		return &local, nil
	}
	r := newReader(withSubnets(entry.Entry, subnets), entry.Field+".")
	filled := readDelegate(r, &local)
	filled.Field = entry.Field
	filled.Deferred = entry.Deferred
	filled.openRanges = true
	*entry = filled
	return &local, r.fault()
}

// SpanAround returns the one of the network's Spans that holds addr. It is not valid if none does.
func (n *Network) SpanAround(addr netip.Addr) netip.Prefix {
	for _, span := range n.Spans {
		if span.Contains(addr) {
			return span
		}
	}
	return netip.Prefix{}
}
