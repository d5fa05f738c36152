package overlay

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// This is the nftables table's share of the detour that detour.go describes. Only a network that encrypts has it.

// mapInsides leads from the address of a peer behind one-to-one NAT to that of its link. There is one for each family.
const mapInsides = "insides"

// detourChains adds the sets and the chains of the detour.
func (b *builder) detourChains() {
	for _, s := range b.spans {
		b.Set(s.Set(mapInsides), s.AddrType()).Value = s.AddrType()
	}
	b.markByPort()
	b.standInForNAT()
	b.markHostsPackets()
	b.keepContainersSource()
	b.refusePlain()
}

func (s span) toPeer() nft.Exprs { return slices.Concat(s.Packet(), nft.In(s.Set(setPeers), s.Dst())) }

func (b *builder) hasDetourMark() nft.Exprs {
	return nft.Mark().Masked(nft.Native(markBits)).Is(nft.Native(b.detour.mark)...)
}

func (b *builder) setDetourMark() nft.Exprs { return nft.SetMark(markBits, b.detour.mark) }

// isTunnel matches a link that encrypts. That of another network will do as well as this one's.
func (b *builder) isTunnel(link nft.Field) nft.Exprs {
	return link.Is([]byte(b.transport.Traits().LinkPrefix)...)
}

func (b *builder) isNoTunnel(link nft.Field) nft.Exprs {
	return link.IsNot([]byte(b.transport.Traits().LinkPrefix)...)
}

// fromBehindHost matches a packet that has not come from the other nodes' side, as one of Docker's containers.
func (b *builder) fromBehindHost() nft.Exprs {
	match := b.isNoTunnel(nft.InLink())
	for _, carrier := range b.Carriers() {
		match = append(match, nft.InLink().IsNot(nft.LinkName(carrier)...)...)
	}
	return match
}

// standInForNAT does what a peer's one-to-one NAT would, which cannot see into the tunnel.
func (b *builder) standInForNAT() {
	const afterPorts = 2
	forwarded := b.Translating("to_insides", nftables.ChainHookPrerouting, *nftables.ChainPriorityNATDest+afterPorts)
	own := b.Translating("host_to_insides", nftables.ChainHookOutput, *nftables.ChainPriorityNATDest+afterPorts)
	for _, s := range b.spans {
		translate := s.RedirectBy(s.Set(mapInsides), false, s.Dst())
		forwarded(s.Packet(), s.Src().Inside(s.own), translate)
		forwarded(s.toPeer(), b.fromBehindHost(), nft.Jump(chainToPeer))
		forwarded(s.Packet(), b.hasDetourMark(), translate)
		own(s.toPeer(), nft.Jump(chainToPeer))
		own(s.Packet(), b.hasDetourMark(), translate)
	}
}

// markHostsPackets marks those of the host, and of the clients that it masquerades, that belong in the tunnel.
// The chains come after every translation of a destination.
func (b *builder) markHostsPackets() {
	priority := *nftables.ChainPriorityNATDest + 10
	forwarded := b.Hooked("detour", nftables.ChainHookPrerouting, priority)
	own := b.Hooked("host_detour", nftables.ChainHookOutput, priority)
	// Only in a chain of this type does a new mark have the host's own packet routed again.
	b.Layout.Chains[len(b.Layout.Chains)-1].Hook.Type = nftables.ChainTypeRoute

	// A reply is routed before it has its mapped port back, so it goes by the way that its request came. The
	// request gets its mark again too, since a rule such as wg-quick's may have overwritten that.
	for _, s := range b.spans {
		forwarded(b.fromTunnel(), s.Packet(), nft.In(s.Set(setPeers), s.Src()), b.setDetourMark(), nft.FromClient(), b.detour.label.Set())
	}
	forwarded(b.detour.label.IsSet(), b.setDetourMark())
	own(b.detour.label.IsSet(), b.setDetourMark())
	for _, s := range b.spans {
		forwarded(s.toPeer(), b.fromBehindHost(), nft.Jump(chainToPeer))
		own(s.toPeer(), nft.Jump(chainToPeer))
	}
}

// admitPeersOwnAddrs adds to the chain for the tunnel's inner packets. The mark lets a check of the
// reverse path find the tunnel.
func (b *builder) admitPeersOwnAddrs(fromTunnel nft.AddRule) {
	for _, s := range b.spans {
		fromTunnel(s.Packet(), nft.In(s.Set(setPeers), s.Src()), b.setDetourMark(), nft.Accept())
	}
}

// keepContainersSource has a peer's host see a container's own address, so that its answers take the
// tunnel too. The chain comes before every other that translates a source, the policy's included.
func (b *builder) keepContainersSource() {
	rule := b.Translating("detour_source", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-3)
	for _, s := range b.spans {
		rule(s.Packet(), s.Src().Inside(s.own), b.isTunnel(nft.OutLink()), s.TranslateSource(s.Src()))
	}
}

// refusePlain drops what should be in the tunnel and is not.
func (b *builder) refusePlain() {
	const beforeOtherForwardChains = -146
	arriving := b.Hooked("plain_in", nftables.ChainHookForward, beforeOtherForwardChains)
	leaving := b.Hooked("plain_out", nftables.ChainHookPostrouting, *nftables.ChainPriorityFilter)
	for _, s := range b.spans {
		// This is a peer's host that has not heard of a static port yet. No TCP connection comes about,
		// so it sends no data, and a later attempt takes the tunnel.
		fromPeer := nft.In(s.Set(setPeers), s.Src())
		arriving(s.Packet(), s.Dst().Inside(s.own), b.isNoTunnel(nft.InLink()), fromPeer, nft.Count(), nft.Drop())

		// These stand in for a route or a routing rule that someone has deleted.
		plain := b.isNoTunnel(nft.OutLink())
		leaving(plain, s.elsewhere(s.Dst()), nft.Count(), nft.Drop())
		leaving(plain, s.toPeer(), s.Src().Inside(s.own), nft.Count(), nft.Drop())
		leaving(plain, b.hasDetourMark(), s.toPeer(), nft.Count(), nft.Drop())
	}
}

// detourElements returns the peers' own addresses, and the ports that may be mapped on them.
func detourElements(m topology.Mesh) (elements []nft.Element) {
	for _, peer := range peerHosts(m) {
		for _, addr := range peer.addrs {
			if m.Serves(model.FamilyOf(addr)) {
				elements = append(elements, peer.elementsAt(addr)...)
			}
		}
	}
	return elements
}

// elementsAt returns the elements for one of the peer's addresses.
func (p peerHost) elementsAt(addr netip.Addr) []nft.Element {
	f := nft.FamilyOf(addr)
	elements := []nft.Element{peerElement(addr)}
	if p.isTranslated(addr) && slices.Contains(p.addrs, p.Inside) && p.Inside.BitLen() == addr.BitLen() {
		elements = append(elements, nft.Element{Set: f.Set(mapInsides), Key: nft.Key(addr.AsSlice()), Value: nft.Key(p.Inside.AsSlice())})
	}
	return append(elements, blockElements(addr, p.PortRanges)...)
}
