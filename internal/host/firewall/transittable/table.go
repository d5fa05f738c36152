// Package transittable keeps the host from becoming a router when we turn forwarding on.
//
// Containers need the host-wide switch, which would also join all of the host's own networks.
// So one nftables table, on either backend, drops what passes from one of those to another:
//
//	forward   a container's packet is accepted, and any other goes to its family's chain
//	from_v4   goes on if the packet came in from one of the host's networks
//	to_v4     drops it if it also leaves for one
//
// The host's networks are the links that it had when we turned forwarding on, and any network
// card, VLAN or bond that it gets later. Any other new link, such as a bridge or a tunnel, is
// taken for that of a Docker, libvirt or VPN which would have turned forwarding on itself.
package transittable

import (
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

// Name is the table's, in the inet family.
const Name = nftables.TableName + "_transit"

var table = &nft.Table{Name: Name, Family: nft.TableFamilyINet}

// The sets, which exist for each family that is closed. They hold the lists of a model.Transit.
const (
	setLinks      = "links"
	setBridges    = "bridges"
	setForwarding = "forwarding"
)

// wiredKinds are the kinds of link that lead to a network as a card does.
var wiredKinds = []string{"vlan", "bond", "team"}

func tableOf(want model.Rules) nftables.Table {
	b := nftexpr.NewBuilder(table)
	const afterGuard = -140
	forward := b.Hooked("forward", nft.ChainHookForward, afterGuard)
	for _, match := range containerPackets(want.Subnets) {
		forward(match, nftexpr.Accept())
	}
	for _, transit := range want.Transit {
		f := nftexpr.Family(transit.Family)
		addSets(b, transit)
		forward(f.Packet(), nftexpr.GoTo(f.Set("from")))

		from := b.Chain(f.Set("from"))
		from(nftexpr.In(f.Set(setForwarding), nftexpr.InLink()), nftexpr.Accept())
		ifHostNetwork(from, f, nftexpr.InLink(), nftexpr.InKind(), nftexpr.GoTo(f.Set("to")))

		to := b.Chain(f.Set("to"))
		to(nftexpr.In(f.Set(setBridges), nftexpr.InLink(), nftexpr.OutLink()), nftexpr.Accept())
		ifHostNetwork(to, f, nftexpr.OutLink(), nftexpr.OutKind(), append(nftexpr.Exprs{&expr.Counter{}}, nftexpr.Drop()...))
	}
	return b.Table
}

// ifHostNetwork ends a chain: in verdict if the link leads to a network of the host's, and
// otherwise in accept.
func ifHostNetwork(rule func(...nftexpr.Exprs), f nftexpr.Family, link, kind nftexpr.Field, verdict nftexpr.Exprs) {
	rule(nftexpr.In(f.Set(setLinks), link), verdict)
	for _, wired := range wiredKinds {
		rule(kind.Is(nftexpr.LinkName(wired)...), verdict)
	}
	// A network card has no kind, and so fails every test of it. All other links pass this one.
	rule(kind.IsNot(nftexpr.LinkName("device")...), nftexpr.Accept())
	rule(verdict)
}

func addSets(b *nftexpr.Builder, transit model.Transit) {
	f := nftexpr.Family(transit.Family)
	add := func(set string, key ...[]byte) {
		b.Elements = append(b.Elements, nftables.Element{Set: f.Set(set), Key: nftexpr.Key(key...)})
	}
	b.Set(f.Set(setLinks), nft.TypeIFName)
	for _, name := range transit.Links {
		add(setLinks, nftexpr.LinkName(name))
	}
	b.Set(f.Set(setForwarding), nft.TypeIFName)
	for _, name := range transit.Forwarding {
		add(setForwarding, nftexpr.LinkName(name))
	}
	b.Set(f.Set(setBridges), nft.TypeIFName, nft.TypeIFName)
	for _, name := range transit.Bridges {
		add(setBridges, nftexpr.LinkName(name), nftexpr.LinkName(name))
	}
}

// containerPackets returns a condition for each direction of each subnet. Its link may be
// one of the host's, such as a bridge of the operator's.
func containerPackets(subnets []model.Subnet) (matches []nftexpr.Exprs) {
	for i, s := range subnets {
		if s.Part || slices.ContainsFunc(subnets[:i], s.Same) {
			continue
		}
		var in, out nftexpr.Exprs
		switch {
		case s.Link != "" && (s.Routed || s.Outbound || s.Private):
			in, out = nftexpr.InLink().Is(nftexpr.LinkName(s.Link)...), nftexpr.OutLink().Is(nftexpr.LinkName(s.Link)...)
		case s.Routed:
			start, _ := model.PTPLinks.Prefix()
			in, out = nftexpr.InLink().Is([]byte(start)...), nftexpr.OutLink().Is([]byte(start)...)
		default: // the subnet may be a LAN, and only mapped ports lead through the host
			in = nftexpr.Conn(expr.CtKeySTATUS).HasAny(nftexpr.Native(nftables.StatusDNAT))
			out = in
		}
		f := nftexpr.FamilyOf(s.Prefix.Addr())
		from := slices.Concat(in, f.Packet(), f.Src().Inside(s.Prefix))
		to := slices.Concat(out, f.Packet(), f.Dst().Inside(s.Prefix))
		matches = append(matches, from, to)
	}
	return matches
}
