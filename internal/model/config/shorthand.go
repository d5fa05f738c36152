package config

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Shorthand is the keys that say all that can vary in the default list of delegates.
type Shorthand struct {
	// Bridge is empty if the network is routed.
	Bridge string
	// subnets is nil if they are left open, for OnSubnets to fill in.
	subnets []netip.Prefix
}

func readShorthand(r Reader, n *Network) *Shorthand {
	s := &Shorthand{subnets: readSubnets(r)}
	if n.Spans != nil {
		s.subnets = nil
	}
	routed := Read(r, "routed", false)
	if !routed {
		s.Bridge = ReadLinkName(r, "bridge", cmp.Or(n.DefaultBridge, DefaultBridge))
	} else if r.Has("bridge") {
		r.Failf("bridge", `cannot stand beside "routed", whose containers are on no bridge`).Fixf("remove one of the two keys")
	}
	return s
}

// entries returns the default list.
func (s *Shorthand) entries() []Object {
	return []Object{
		{"type": Marshal(TypeLoopback)},
		s.vethEntry(),
		{"type": Marshal(TypeFirewall)},
		{"type": Marshal(TypePortmap)},
	}
}

func (s *Shorthand) vethEntry() Object {
	ipam := Object{"type": Marshal(HostLocal)}
	if s.subnets != nil {
		ipam = HostLocalOn(s.subnets)
	}
	yes := Marshal(true)
	if s.Bridge == "" {
		return Object{"type": Marshal(TypePTP), "ipMasq": yes, "capabilities": Marshal(Object{"ips": yes}), "ipam": Marshal(ipam)}
	}
	return Object{
		"type":         Marshal(TypeBridge),
		"bridge":       Marshal(s.Bridge),
		"isGateway":    yes,
		"ipMasq":       yes,
		"capabilities": Marshal(Object{"ips": yes, "mac": yes}),
		"ipam":         Marshal(ipam),
	}
}

// IsRouted reports whether the network has the key "routed".
func (n *Network) IsRouted() bool { return n.Shorthand != nil && n.Shorthand.Bridge == "" }

// OnBridge returns a copy of a network with the default list, as it is with its containers on that
// bridge. If the name is empty, the copy is routed.
func (n *Network) OnBridge(name string) *Network {
	other := *n
	other.Shorthand = &Shorthand{Bridge: name, subnets: n.Shorthand.subnets}
	other.Delegates = readList(newReader(Object{}, ""), &other, other.Shorthand.entries()) // the keys have been validated
	return &other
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
