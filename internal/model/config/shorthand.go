package config

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// defaultList returns the delegates of a configuration that has no "delegates" key. The shorthand
// keys "bridge" and "subnets" say all that can vary.
func defaultList(r Reader, n *Network) []Object {
	ipam := HostLocalOn(readSubnets(r))
	if n.Spans != nil {
		ipam = Object{"type": Marshal(HostLocal)} // OnSubnets fills in the ranges
	}
	bridge := ReadLinkName(r, "bridge", cmp.Or(n.DefaultBridge, DefaultBridge))
	yes := Marshal(true)
	return []Object{
		{"type": Marshal(TypeLoopback)},
		{
			"type":         Marshal(TypeBridge),
			"bridge":       Marshal(bridge),
			"isGateway":    yes,
			"ipMasq":       yes,
			"capabilities": Marshal(Object{"ips": yes, "mac": yes}),
			"ipam":         Marshal(ipam),
		},
		{"type": Marshal(TypeFirewall)},
		{"type": Marshal(TypePortmap)},
	}
}

func readSubnets(r Reader) (subnets []netip.Prefix) {
	texts := Read(r, "subnets", []string{DefaultSubnet})
	if len(texts) == 0 {
		r.Failf("subnets", "is empty").Fixf("give an IPv4 subnet, an IPv6 subnet or one of each")
	}
	for _, text := range texts {
		subnet := ParseSubnet(r, "subnets", text)
		family := model.FamilyOf(subnet.Addr())
		if slices.ContainsFunc(subnets, func(o netip.Prefix) bool { return model.FamilyOf(o.Addr()) == family }) {
			r.Failf("subnets", "has two IPv%d subnets", family).Fixf("give at most one of each family")
		}
		subnets = append(subnets, subnet)
	}
	return subnets
}
