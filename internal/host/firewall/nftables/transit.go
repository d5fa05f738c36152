package nftables

import (
	"context"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// TransitTableName is the name of the table that keeps the host's networks apart, in the inet
// family. As the prefix of nft.Conn.Compare, it has that table removed once it is not wanted.
const TransitTableName = TableName + "_transit"

// The sets, which exist for each family that is closed. They hold the lists of a model.Transit.
const (
	setLinks      = "links"
	setBridges    = "bridges"
	setForwarding = "forwarding"
)

// wiredKinds are the kinds of link that lead to a network as a card does.
var wiredKinds = []string{"vlan", "bond", "team"}

// TransitTables returns the table that closes want.Transit, or none if that is empty.
func TransitTables(want model.Rules) []nft.Table {
	if len(want.Transit) == 0 {
		return nil
	}
	d := transitDesign{subnets: containerSubnets(want.Subnets)}
	var elements []nft.Element
	for _, transit := range want.Transit {
		d.families = append(d.families, nft.Family(transit.Family))
		elements = append(elements, transitElements(transit)...)
	}
	return []nft.Table{{TableID: nft.Inet(TransitTableName), Design: d, Elements: elements}}
}

func transitElements(transit model.Transit) (elements []nft.Element) {
	add := func(set string, key ...[]byte) {
		elements = append(elements, nft.Element{Set: nft.Family(transit.Family).Set(set), Key: nft.Key(key...)})
	}
	for _, name := range transit.Links {
		add(setLinks, nft.LinkName(name))
	}
	for _, name := range transit.Forwarding {
		add(setForwarding, nft.LinkName(name))
	}
	for _, name := range transit.Bridges {
		add(setBridges, nft.LinkName(name), nft.LinkName(name))
	}
	return elements
}

// transitDesign is the nft.Design of the transit table.
type transitDesign struct {
	families []nft.Family
	subnets  []containerSubnet
}

// containerSubnet is a subnet whose packets are forwarded, although its link may be one of the
// host's, such as a bridge of the operator's.
type containerSubnet struct {
	prefix netip.Prefix
	// link is empty if the subnet may be a LAN. Then only mapped ports lead through the host.
	link model.LinkPattern
}

func containerSubnets(subnets []model.Subnet) (list []containerSubnet) {
	for i, s := range subnets {
		if s.Part || slices.ContainsFunc(subnets[:i], s.Same) {
			continue
		}
		forwarded := s.Routed || s.Outbound || s.Private
		subnet := containerSubnet{prefix: s.Prefix}
		switch {
		case s.Link != "" && forwarded:
			subnet.link = model.LinkPattern(s.Link)
		case s.Routed:
			subnet.link = model.PTPLinks
		}
		list = append(list, subnet)
	}
	return list
}

// passes matches a packet of the subnet, by the link and the address on the containers' side.
func (s containerSubnet) passes(link, addr nft.Field) nft.Exprs {
	way := nft.DestinationTranslated()
	if s.link != "" {
		way = matchLink(link, firewall.Match[string]{Value: string(s.link)})
	}
	return slices.Concat(way, nft.FamilyOf(s.prefix.Addr()).Packet(), addr.Inside(s.prefix))
}

// Build implements nft.Design.
func (d transitDesign) Build() (nft.Layout, error) {
	const afterGuard = -140
	var b nft.Builder
	forward := b.Hooked("forward", nftables.ChainHookForward, afterGuard)
	for _, s := range d.subnets {
		f := nft.FamilyOf(s.prefix.Addr())
		forward(s.passes(nft.InLink(), f.Src()), nft.Accept())
		forward(s.passes(nft.OutLink(), f.Dst()), nft.Accept())
	}
	for _, f := range d.families {
		b.Set(f.Set(setLinks), nftables.TypeIFName)
		b.Set(f.Set(setForwarding), nftables.TypeIFName)
		b.Set(f.Set(setBridges), nftables.TypeIFName, nftables.TypeIFName)
		forward(f.Packet(), nft.GoTo(f.Set("from")))

		from := b.Chain(f.Set("from"))
		from(nft.In(f.Set(setForwarding), nft.InLink()), nft.Accept())
		ifHostNetwork(from, f, nft.InLink(), nft.InKind(), nft.GoTo(f.Set("to")))

		to := b.Chain(f.Set("to"))
		to(nft.In(f.Set(setBridges), nft.InLink(), nft.OutLink()), nft.Accept())
		ifHostNetwork(to, f, nft.OutLink(), nft.OutKind(), slices.Concat(nft.Count(), nft.Drop()))
	}
	return b.Layout, nil
}

// ifHostNetwork ends a chain: in verdict if the link leads to a network of the host's, and
// otherwise in accept.
func ifHostNetwork(rule nft.AddRule, f nft.Family, link, kind nft.Field, verdict nft.Exprs) {
	rule(nft.In(f.Set(setLinks), link), verdict)
	for _, wired := range wiredKinds {
		rule(kind.Is(nft.LinkName(wired)...), verdict)
	}
	// A network card has no kind, and so fails every test of it. All other links pass this one.
	rule(kind.IsNot(nft.LinkName("device")...), nft.Accept())
	rule(verdict)
}

// ReadTransit returns what the kernel's table closes, for a ledger that has lost its note.
func ReadTransit(ctx context.Context, conn *nft.Conn) (closed []model.Transit, err error) {
	have, err := conn.Read(ctx, nft.Inet(TransitTableName))
	if nft.Absent(err) {
		return nil, nil
	}
	for _, f := range nft.Families() {
		if have.HasSet(f.Set(setLinks)) {
			closed = append(closed, model.Transit{
				Family:     model.Family(f),
				Links:      linksIn(have, f.Set(setLinks)),
				Bridges:    linksIn(have, f.Set(setBridges)),
				Forwarding: linksIn(have, f.Set(setForwarding)),
			})
		}
	}
	return closed, err
}

// linksIn returns the name with which each element of a set begins.
func linksIn(have nft.KernelTable, set string) (names []string) {
	for _, e := range have.Elements {
		if e.Set == set {
			names = append(names, unix.ByteSliceToString([]byte(e.Key)))
		}
	}
	return names
}
