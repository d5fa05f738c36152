package tables

import (
	"slices"
	"strconv"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// The chains of the bridge table that others refer to.
const (
	chainForged        = "forgery"
	chainFlood         = "flood"
	chainFromUnknown   = "from_unknown"
	chainFromGlobal    = "from_global"
	chainFromLinkLocal = "from_link_local"
	chainAdvertisement = "advertisement"
)

// bridgeTable adds the rules that tie each address to one veth, in both directions, so
// that the inet table can go by addresses. They come before br_netfilter, and before the
// bridge learns a MAC.
func (b *builder) bridgeTable() {
	const first = -300
	b.bridgeSets()
	b.senders(b.Hooked("prerouting", nftables.ChainHookPrerouting, first))
	b.flood()
	b.receivers(b.Hooked("forward", nftables.ChainHookForward, first), nft.GoTo(chainFlood))
	b.receivers(b.Hooked("output", nftables.ChainHookOutput, first), nft.Accept())
}

func (b *builder) bridgeSets() {
	b.Set(setVeths, nftables.TypeIFName)
	b.Set(setForged, nftables.TypeIFName).Counter = true
	b.Set(setMACs, nftables.TypeEtherAddr)
	b.Set(setLinkLocal, nftables.TypeIFName, nftables.TypeEtherAddr, nftables.TypeIP6Addr)
	for i := range addrWords {
		b.Set(setWord+strconv.Itoa(i), nftables.TypeIP6Addr, nftables.TypeClassID)
	}
	for _, f := range nft.Families() {
		b.Set(f.Set(setContainers), f.AddrType())
		b.Set(f.Set(setSources), nftables.TypeIFName, nftables.TypeEtherAddr, f.AddrType())
	}
	for _, d := range spec.Directions() {
		b.Set(b.index.multicastSet(d), nftables.TypeIFName)
	}
}

// senders lets a container speak only with its own MAC and addresses, and only IP and
// ARP without a VLAN tag.
func (b *builder) senders(rule nft.AddRule) {
	v4 := nft.IPv4
	v6 := nft.IPv6
	arp := nft.EtherType(unix.ETH_P_ARP)
	owns := func(set string, addr nft.Field) nft.Exprs { return nft.In(set, nft.InLink(), srcMAC(), addr) }

	rule(v4.Frame(), owns(v4.Set(setSources), v4.Src()), nft.Accept())
	rule(v6.Frame(), owns(v6.Set(setSources), v6.Src()), nft.GoTo(chainFromGlobal))
	rule(v6.Frame(), owns(setLinkLocal, v6.Src()), nft.GoTo(chainFromLinkLocal))
	rule(arp, owns(v4.Set(setSources), arpSender()), nft.Accept())
	rule(nft.In(setVeths, nft.InLink()), nft.GoTo(chainForged))
	rule(isVeth(nft.InLink()), nft.GoTo(chainFromUnknown))

	b.fromUnknown()
	b.fromIPv6()
	b.advertisement()
	b.forgery()
}

func advertisement() nft.Exprs {
	return slices.Concat(nft.IPv6.Frame(), icmpv6(neighborAdvert, neighborAdvert))
}

// fromUnknown keeps a veth that is not known yet from posing as one that is, or as a gateway.
func (b *builder) fromUnknown() {
	unknown := b.Chain(chainFromUnknown)
	unknown(nft.In(setMACs, srcMAC()), b.drop())
	unknown(nft.EtherType(unix.ETH_P_ARP), nft.In(nft.IPv4.Set(setContainers), arpSender()), b.drop())
	for _, subnet := range b.realm.Subnets {
		if subnet.Addr().Is6() {
			unknown(advertisement(), advertised(nftables.TypeIP6Addr, 0).Inside(subnet), b.drop())
		}
	}
	for _, f := range nft.Families() {
		unknown(f.Frame(), nft.In(f.Set(setContainers), f.Src()), b.drop())
	}
}

// fromIPv6 keeps a container that uses its own address from acting as a router. From its
// link-local address it may only find its neighbours.
func (b *builder) fromIPv6() {
	global := b.Chain(chainFromGlobal)
	global(nft.Protocol().IsNot(unix.IPPROTO_ICMPV6), nft.Accept())
	global(advertisement(), nft.GoTo(chainAdvertisement))
	for _, routersOnly := range []byte{listenerQuery, routerAdvert, redirect} {
		global(nft.IPv6.Frame(), icmpv6(routersOnly, routersOnly), nft.GoTo(chainForged))
	}

	local := b.Chain(chainFromLinkLocal)
	local(advertisement(), nft.GoTo(chainAdvertisement))
	acceptDiscovery(local)
	local(nft.GoTo(chainForged))
}

// advertisement accepts a neighbour advertisement only if it is for its own source address, as
// those of Linux are. The two are compared word by word. One lookup of the whole address would
// do, but nft before 1.0.9 could then not load a saved copy of the host's ruleset.
func (b *builder) advertisement() {
	rule := b.Chain(chainAdvertisement)
	loadWord := func(i int) nft.Exprs { return setPriority(advertised(nftables.TypeClassID, 4*i)) }
	for i := range addrWords {
		rule(advertisement(), loadWord(i), nft.NotIn(setWord+strconv.Itoa(i), nft.IPv6.Src(), priority()), nft.GoTo(chainForged))
	}
	// None of those rules matches a fragment that ends before the address does, and neither does this one.
	rule(advertisement(), loadWord(addrWords-1), clearPriority(), nft.Accept())
	rule(nft.GoTo(chainForged))
}

// forgery counts and drops a frame that its veth may not send.
func (b *builder) forgery() {
	rule := b.Chain(chainForged)
	// Every kernel sends some ICMPv6 unasked, which is not worth counting.
	rule(nft.IPv6.Frame(), nft.Protocol().Is(unix.IPPROTO_ICMPV6), b.drop())
	rule(nft.In(setForged, nft.InLink()))
	rule(b.drop())
}

func acceptDiscovery(rule nft.AddRule) {
	for _, kinds := range [][2]byte{{neighborSolicit, neighborAdvert}, {listenerReport, listenerDone}, {listenerReport2, listenerReport2}} {
		rule(nft.IPv6.Frame(), icmpv6(kinds[0], kinds[1]), nft.Accept())
	}
}

// receivers lets a container get only the packets that are addressed to it, since those
// are the ones that were judged as its own. toAll deals with broadcast and multicast.
func (b *builder) receivers(rule nft.AddRule, toAll nft.Exprs) {
	for _, f := range nft.Families() {
		rule(f.Frame(), nft.In(f.Set(setSources), nft.OutLink(), dstMAC(), f.Dst()), nft.Accept())
	}
	rule(nft.EtherType(unix.ETH_P_ARP), nft.Accept())
	rule(dstMAC().HasAny([]byte{1, 0, 0, 0, 0, 0}), toAll)
	v6 := nft.IPv6
	toLinkLocal := nft.In(setLinkLocal, nft.OutLink(), dstMAC(), v6.Dst())
	rule(v6.Frame(), icmpv6(neighborSolicit, neighborAdvert), toLinkLocal, nft.Accept())
	rule(nft.In(setVeths, nft.OutLink()), nft.Count(), b.drop())
}

// flood passes a broadcast or multicast only between containers that nothing limits.
func (b *builder) flood() {
	rule := b.Chain(chainFlood)
	acceptDiscovery(rule)
	maySend := nft.In(b.index.multicastSet(spec.Egress), nft.InLink())
	mayReceive := nft.In(b.index.multicastSet(spec.Ingress), nft.OutLink())
	rule(maySend, mayReceive, nft.Accept())
	rule(nft.In(setVeths, nft.InLink()), b.drop())
	rule(nft.In(setVeths, nft.OutLink()), b.drop())
}
