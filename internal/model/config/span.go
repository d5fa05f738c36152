package config

import (
	"maps"
	"net/netip"
	"slices"
)

// A network may span several hosts, each of which has one subnet of its ranges. Its conflist is
// the same on all of them, so the bridge entry may leave its addresses open, to be filled in with
// those of the host.

// leavesRangesOpen reports whether an entry is a bridge whose host-local names no addresses.
func leavesRangesOpen(entry Object) bool {
	ipam := ipamOf(entry)
	return entry.Type() == TypeBridge && ipam.Type() == HostLocal && !ipam.Has("ranges") && !ipam.Has("subnet")
}

// ipamOf returns an entry's ipam object. A fault in it is reported when the entry is read.
func ipamOf(entry Object) Object { return Read[Object](Reader{entry, "", new(error)}, "ipam", nil) }

// withSubnets returns the entry with these ranges, and with default routes unless it has routes.
func withSubnets(entry Object, subnets []netip.Prefix) Object {
	ipam := ipamOf(entry)
	made := HostLocalOn(subnets)
	Set(ipam, "ranges", made["ranges"])
	if !ipam.Has("routes") {
		Set(ipam, "routes", made["routes"])
	}
	entry = maps.Clone(entry)
	Set(entry, "ipam", ipam)
	return entry
}

// FixedSubnets returns those that the bridge entry of a network with Spans names itself, IPv4
// first. They are nil if it leaves them open.
func (n *Network) FixedSubnets() (subnets []netip.Prefix) {
	bridge := n.Find(TypeBridge)
	if bridge == nil || bridge.openRanges {
		return nil
	}
	for _, r := range bridge.Link.IPAM.Ranges {
		subnets = append(subnets, r.Subnet)
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// OnSubnets returns a copy of a network with Spans, as it is on the host that has these subnets.
// With none it has no addresses to give, though its delegates can still serve a DEL.
func (n *Network) OnSubnets(subnets []netip.Prefix) (_ *Network, err error) {
	own := *n
	own.Delegates = slices.Clone(n.Delegates)
	bridge := own.Find(TypeBridge)
	switch {
	case !bridge.openRanges:
	case len(subnets) == 0:
		bridge.Link = new(*bridge.Link)
		bridge.Link.IPAM.Ranges = nil
	default:
		filled := readDelegate(Reader{withSubnets(bridge.Entry, subnets), bridge.Field + ".", &err}, &own)
		filled.Field = bridge.Field
		filled.Deferred = bridge.Deferred
		filled.openRanges = true
		*bridge = filled
	}
	return &own, err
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
