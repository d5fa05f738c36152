package config

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// This file gives a cluster network's bridge entry the subnets of one node.

// leavesRangesOpen reports whether an entry is a bridge whose host-local names no addresses.
func leavesRangesOpen(entry Object) bool {
	ipam := read[Object](reader{entry, "", new(error)}, "ipam", nil)
	return entry.Type() == TypeBridge && ipam.Type() == HostLocal && !ipam.Has("ranges") && !ipam.Has("subnet")
}

// withSubnets returns the entry with these ranges, and with default routes unless it has routes.
func withSubnets(entry Object, subnets []netip.Prefix) Object {
	ipam, made := read[Object](reader{entry, "", new(error)}, "ipam", nil), HostLocalOn(subnets)
	if Set(ipam, "ranges", made["ranges"]); !ipam.Has("routes") {
		Set(ipam, "routes", made["routes"])
	}
	entry = maps.Clone(entry)
	Set(entry, "ipam", ipam)
	return entry
}

func (n *Network) checkCluster(r reader) {
	if n.Cluster == nil {
		return
	}
	links := slices.DeleteFunc(slices.Clone(n.Delegates), func(d Delegate) bool { return d.Link == nil })
	switch {
	case r.Has("subnets"):
		r.failf("subnets", `cannot stand beside "cluster", which gives each node its own`).fixf("remove the key")
	case n.MTUFrom != "":
		r.failf("mtuFrom", `cannot stand beside "cluster"`).fixf("name the link in cluster.interface")
	case len(links) != 1 || links[0].Type != TypeBridge || !links[0].Link.Gateway || links[0].Link.IPAM.Type != HostLocal || links[0].Link.VLANFiltering:
		r.failf("cluster", `needs one interface: a bridge with "isGateway", host-local and no VLAN`).fixf(`make it that, or leave "delegates" out`)
	default:
		*r.err = cmp.Or(*r.err, n.checkFixedSubnets())
	}
}

// FixedSubnets returns those that a cluster network's bridge entry names itself, as Nomad's
// built-in one does, IPv4 first. They are nil if the node may have any.
func (n *Network) FixedSubnets() (subnets []netip.Prefix) {
	if d := n.Find(TypeBridge); d != nil && !d.fromCluster {
		for _, r := range d.Link.IPAM.Ranges {
			subnets = append(subnets, r.Subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

func (n *Network) checkFixedSubnets() error {
	subnets := n.FixedSubnets()
	if subnets == nil {
		return nil
	}
	const fix = "give this node a subnet of its own from each range, which for Nomad's built-in network is bridge_network_subnet or bridge_network_subnet_ipv6"
	if len(subnets) != len(n.Cluster.Ranges) {
		return Faultf("cluster.ranges", "network %s has the subnets %v, which are not one for each of %v", n.Name, subnets, n.Cluster.Prefixes()).Fixf(fix)
	}
	for i, r := range n.Cluster.Ranges {
		if !r.Holds(subnets[i]) {
			return Faultf("cluster.ranges", "subnet %s of network %s is not a /%d within %s", subnets[i], n.Name, r.NodePrefix, r.Subnet).Fixf(fix)
		}
	}
	if slot, ok := n.Cluster.SlotOf(subnets[0]); !ok {
		return Faultf("cluster.ranges", "subnet %s of network %s is not among the first %d, which is all that %v have room for", subnets[0], n.Name, n.Cluster.Slots(), n.Cluster.Prefixes()).Fixf(fix)
	} else if twins := n.Cluster.SubnetsAt(slot); !slices.Equal(twins, subnets) {
		return Faultf("cluster.ranges", "subnets %v of network %s are not at the same place in their ranges", subnets, n.Name).Fixf("use %s with %s", twins[1], twins[0])
	}
	for _, r := range n.Find(TypeBridge).Link.IPAM.Ranges {
		if r.Gateway != model.GatewayOf(r.Subnet) {
			return Faultf("cluster", "other nodes take %s for this one's gateway, not %s", model.GatewayOf(r.Subnet), r.Gateway).Fixf(`remove "gateway" from the ipam`)
		}
	}
	return nil
}

// OnSubnets returns a cluster network as it is on the node that has these subnets. With
// none it has no addresses to give, though its delegates can still serve a DEL.
func (n *Network) OnSubnets(subnets []netip.Prefix) (_ *Network, err error) {
	own := *n
	own.Delegates = slices.Clone(n.Delegates)
	switch d := own.Find(TypeBridge); {
	case !d.fromCluster:
		err = n.checkFixedSubnets()
	case len(subnets) == 0:
		d.Link = new(*d.Link)
		d.Link.IPAM.Ranges = nil
	default:
		field := d.Field
		*d = readDelegate(reader{withSubnets(d.Entry, subnets), field + ".", &err}, &own)
		d.Field, d.fromCluster, d.Deferred = field, true, n.Find(TypeBridge).Deferred
	}
	return &own, err
}
