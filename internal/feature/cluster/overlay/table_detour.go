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

// There is one of each for each family.
const (
	// setListed holds the address, protocol and port of each mapped port that a peer has listed.
	setListed = "listed"
	// mapInsides leads from the address of a peer behind one-to-one NAT to that of its link.
	mapInsides = "insides"
)

// detourChains adds the sets and the chains of the detour.
func (b *builder) detourChains() {
	for _, s := range b.spans {
		b.Set(s.Set(setListed), s.AddrType(), nftables.TypeInetProto, nftables.TypeInetService)
		b.Set(s.Set(mapInsides), s.AddrType()).Value = s.AddrType()
	}
	b.standInForNAT()
	b.markListedPorts()
	b.keepContainersSource()
	b.refusePlain()
}

func (s span) toListedPort() nft.Exprs {
	return slices.Concat(s.Packet(), nft.In(s.Set(setListed), s.Dst(), nft.Protocol(), nft.DstPort()))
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
		forwarded(s.toListedPort(), b.fromBehindHost(), translate)
		own(s.toListedPort(), translate)
	}
}

// markListedPorts sends the host's clients, and those that it masquerades, through the tunnel. They keep
// the address that the peer would see without one. The chains come after every translation of a destination.
func (b *builder) markListedPorts() {
	priority := *nftables.ChainPriorityNATDest + 10
	forwarded := b.Hooked("detour", nftables.ChainHookPrerouting, priority)
	own := b.Hooked("host_detour", nftables.ChainHookOutput, priority)
	// Only in a chain of this type does a new mark have the host's own packet routed again.
	b.Layout.Chains[len(b.Layout.Chains)-1].Hook.Type = nftables.ChainTypeRoute
	for _, s := range b.spans {
		forwarded(s.toListedPort(), b.fromBehindHost(), b.setDetourMark())
		own(s.toListedPort(), b.setDetourMark())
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

// refusePlain drops what should be in the tunnel and is not, and what would be answered outside it.
func (b *builder) refusePlain() {
	const beforeOtherForwardChains = -146
	arriving := b.Hooked("plain_in", nftables.ChainHookForward, beforeOtherForwardChains)
	toHost := b.Hooked("plain_answer", nftables.ChainHookInput, *nftables.ChainPriorityFilter)
	leaving := b.Hooked("plain_out", nftables.ChainHookPostrouting, *nftables.ChainPriorityFilter)
	marked := nft.Mark().Masked(nft.Native(markBits)).Is(nft.Native(b.detour.mark)...)
	for _, s := range b.spans {
		// This is a peer's host that has not heard of a mapped port yet. No TCP connection comes about,
		// so it sends no data, and a later attempt takes the tunnel.
		fromPeer := nft.In(s.Set(setPeers), s.Src())
		arriving(s.Packet(), s.Dst().Inside(s.own), b.isNoTunnel(nft.InLink()), fromPeer, nft.Count(), nft.Drop())

		// A peer's own address may use the tunnel only to reach a container. The host's answer would go back
		// plain, and even an ICMP error quotes the packet.
		toHost(b.isTunnel(nft.InLink()), s.Packet(), fromPeer, nft.FromClient(), nft.Count(), nft.Drop())

		// These stand in for a route or a routing rule that someone has deleted.
		plain := b.isNoTunnel(nft.OutLink())
		toPeer := slices.Concat(s.Packet(), nft.In(s.Set(setPeers), s.Dst()))
		leaving(plain, s.elsewhere(s.Dst()), nft.Count(), nft.Drop())
		leaving(plain, toPeer, s.Src().Inside(s.own), nft.Count(), nft.Drop())
		leaving(plain, toPeer, marked, nft.Count(), nft.Drop())
	}
}

// detourElements returns the peers' own addresses, and the ports that they have listed on them.
func detourElements(m topology.Mesh, lists []topology.PeerContainers) (elements []nft.Element) {
	ports := map[netip.Prefix]topology.Ports{}
	for _, list := range lists {
		if author := m.AuthorOf(list); author != nil {
			ports[author.Subnets[0]] = list.Ports
		}
	}
	for _, peer := range peerHosts(m) {
		for _, addr := range peer.addrs {
			if m.Serves(model.FamilyOf(addr)) {
				elements = append(elements, peer.elementsAt(addr, ports[peer.Subnets[0]])...)
			}
		}
	}
	return elements
}

// elementsAt returns the elements for one of the peer's addresses.
func (p peerHost) elementsAt(addr netip.Addr, ports topology.Ports) []nft.Element {
	f := nft.FamilyOf(addr)
	elements := []nft.Element{peerElement(addr)}
	if p.isTranslated(addr) && slices.Contains(p.addrs, p.Inside) && p.Inside.BitLen() == addr.BitLen() {
		elements = append(elements, nft.Element{Set: f.Set(mapInsides), Key: nft.Key(addr.AsSlice()), Value: nft.Key(p.Inside.AsSlice())})
	}
	for _, port := range p.PortsAt(ports, addr) {
		key := nft.Key(addr.AsSlice(), []byte{port.Protocol.Number()}, nft.Big16(port.At.Port()))
		elements = append(elements, nft.Element{Set: f.Set(setListed), Key: key})
	}
	return elements
}
