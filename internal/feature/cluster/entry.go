package cluster

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// CheckKeys implements config.Extension. A cluster network has one bridge or ptp entry, which
// either leaves its addresses open or names one node's subnets.
func (Feature) CheckKeys(r config.Reader, n *config.Network) {
	settings := SettingsOf(n)
	if settings == nil {
		return
	}
	switch {
	case r.Has("subnets"):
		r.Failf("subnets", `cannot stand beside "cluster", which gives each node its own`).Fixf("remove the key")
	case n.MTUFrom != "":
		r.Failf("mtuFrom", `cannot stand beside "cluster"`).Fixf("name the link in cluster.interface")
	case !hasOneGateway(n):
		r.Failf(Key, `needs one interface: ptp, or a bridge with "isGateway" and no VLAN, with host-local`).
			Fixf(`make it that, or leave "delegates" out`)
	default:
		r.Fail(settings.checkFixedSubnets(n))
	}
}

func hasOneGateway(n *config.Network) bool {
	links := slices.DeleteFunc(slices.Clone(n.Delegates), func(d config.Delegate) bool { return d.Link == nil })
	if len(links) != 1 || !links[0].MakesVeth() {
		return false
	}
	link := links[0].Link
	return link.Gateway && link.IPAM.Type == config.HostLocal && !link.VLANFiltering
}

// checkFixedSubnets fails if the bridge entry names subnets, as Nomad's built-in one does, and they
// cannot serve as this node's.
func (s *Settings) checkFixedSubnets(n *config.Network) error {
	subnets := n.FixedSubnets()
	if subnets == nil {
		return nil
	}
	if err := s.checkOneSlot(n.Name, subnets); err != nil {
		return err
	}
	for _, r := range n.VethEntry().Link.IPAM.Ranges {
		if gateway := model.GatewayOf(r.Subnet); r.Gateway != gateway {
			return config.Faultf(Key, "other nodes take %s for this one's gateway, not %s", gateway, r.Gateway).
				Fixf(`remove "gateway" from the ipam`)
		}
	}
	return nil
}

// checkOneSlot fails unless the subnets are those of one slot of the ranges, and says how they differ.
func (s *Settings) checkOneSlot(network string, subnets []netip.Prefix) error {
	const field = "cluster.ranges"
	const fix = "give this node a subnet of its own from each range, " +
		"which for Nomad's built-in network is bridge_network_subnet or bridge_network_subnet_ipv6"
	if len(subnets) != len(s.Ranges) {
		return config.Faultf(field, "network %s has the subnets %v, which are not one for each of %v",
			network, subnets, s.Prefixes()).Fixf(fix)
	}
	for i, r := range s.Ranges {
		if !r.Holds(subnets[i]) {
			return config.Faultf(field, "subnet %s of network %s is not a /%d within %s",
				subnets[i], network, r.NodePrefix, r.Subnet).Fixf(fix)
		}
	}
	slot, ok := s.SlotOf(subnets[0])
	if !ok {
		return config.Faultf(field, "subnet %s of network %s is not among the first %d, which is all that %v have room for",
			subnets[0], network, s.Slots(), s.Prefixes()).Fixf(fix)
	}
	if ofSlot := s.SubnetsAt(slot); !slices.Equal(ofSlot, subnets) {
		return config.Faultf(field, "subnets %v of network %s are not at the same place in their ranges", subnets, network).
			Fixf("use %s with %s", ofSlot[1], ofSlot[0])
	}
	return nil
}
