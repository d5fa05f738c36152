package flows

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
)

// Abandoned deletes the flows that dead containers started from these addresses.
func Abandoned(addrs []netip.Addr) error { return deleteStale(fromAddrs(addrs), startedBy(addrs)) }

// Mended deletes the flows that began while the rules were wrong. rewired are the
// container addresses whose mappings have changed. Those of them that are dead lose
// the flows that they started as well.
func Mended(rules model.Rules, rewired []netip.Addr) error {
	var dead []netip.Addr
	for _, addr := range rewired {
		if rules.Holders[addr] == "" && slices.Contains(rules.Recorded, addr) {
			dead = append(dead, addr)
		}
	}
	wrong := misdirected(rules.PortSets, rewired)
	abandoned := startedBy(dead)
	return deleteStale(conntrack.Filter{IPv4: true, IPv6: true, All: true}, func(f conntrack.Connection) bool {
		escaped := func(s model.Subnet) bool { return escapedMasquerading(f, s) }
		return wrong(f) || abandoned(f) || slices.ContainsFunc(rules.Subnets, escaped)
	})
}

// escapedMasquerading reports whether a flow has left a subnet with its own source address,
// although the subnet masquerades what goes to that destination.
func escapedMasquerading(f conntrack.Connection, s model.Subnet) bool {
	dst := f.Original.Dst.Addr()
	keptItsSource := s.Prefix.Contains(f.Original.Src.Addr()) && f.Reply.Dst == f.Original.Src
	leaves := !s.Prefix.Contains(dst) && !s.Peers.Contains(dst) && dst.IsGlobalUnicast()
	return keptItsSource && leaves && s.Masquerades(dst) && !hostnet.IsLocal(dst)
}
