package tables

import (
	"slices"
	"strconv"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

// The chains of the bridge table that others refer to.
const (
	chainForged = "forgery"
	chainFlood  = "flood"
)

// bridgeTable holds the rules that tie each address to one veth, in both directions, so
// that the inet table can go by addresses. They come before br_netfilter, and before the
// bridge learns a MAC.
func bridgeTable(l *layout, domain model.Domain) *builder {
	const first = -300
	b := newBuilder(tableOf(domain.File, nft.TableFamilyBridge), l, domain)
	b.Set(setPlugs, nft.TypeIFName)
	b.Set(setForged, nft.TypeIFName).Counter = true
	b.Set(setMACs, nft.TypeEtherAddr)
	b.Set(setLinkLocal, nft.TypeIFName, nft.TypeEtherAddr, nft.TypeIP6Addr)
	for i := range addrWords {
		b.Set(setWord+strconv.Itoa(i), nft.TypeIP6Addr, nft.TypeClassID)
	}
	for _, f := range nftexpr.Families() {
		b.Set(f.Set(setContainers), f.AddrType())
		b.Set(f.Set(setSources), nft.TypeIFName, nft.TypeEtherAddr, f.AddrType())
	}
	for _, d := range spec.Directions() {
		b.Set(l.index.multicastSet(d), nft.TypeIFName)
	}
	for _, gateway := range domain.Gateways {
		b.Elements = append(b.Elements, nftables.Element{Set: nftexpr.FamilyOf(gateway).Set(setContainers), Key: nftexpr.Key(gateway.AsSlice())})
	}
	b.senders(b.Hooked("prerouting", nft.ChainHookPrerouting, first))
	b.flood()
	b.receivers(b.Hooked("forward", nft.ChainHookForward, first), nftexpr.GoTo(chainFlood))
	b.receivers(b.Hooked("output", nft.ChainHookOutput, first), nftexpr.Accept())
	return b
}

// senders lets a container speak only with its own MAC and addresses, and only IP and
// ARP without a VLAN tag.
func (b *builder) senders(rule func(...exprs)) {
	v4, v6, arp := nftexpr.IPv4, nftexpr.IPv6, nftexpr.EtherType(unix.ETH_P_ARP)
	owns := func(set string, addr field) exprs { return nftexpr.In(set, nftexpr.InLink(), srcMAC(), addr) }
	advert := slices.Concat(v6.Frame(), icmpv6(neighborAdvert, neighborAdvert))

	rule(v4.Frame(), owns(v4.Set(setSources), v4.Src()), nftexpr.Accept())
	rule(v6.Frame(), owns(v6.Set(setSources), v6.Src()), nftexpr.GoTo("from_global"))
	rule(v6.Frame(), owns(setLinkLocal, v6.Src()), nftexpr.GoTo("from_link_local"))
	rule(arp, owns(v4.Set(setSources), arpSender()), nftexpr.Accept())
	rule(nftexpr.In(setPlugs, nftexpr.InLink()), nftexpr.GoTo(chainForged))
	// A veth that is not known yet may not pose as one that is, or as a gateway.
	rule(isVeth(nftexpr.InLink()), nftexpr.GoTo("from_unknown"))

	unknown := b.Chain("from_unknown")
	unknown(nftexpr.In(setMACs, srcMAC()), b.drop())
	unknown(arp, nftexpr.In(v4.Set(setContainers), arpSender()), b.drop())
	for _, subnet := range b.domain.Subnets {
		if subnet.Addr().Is6() {
			unknown(advert, advertised(nft.TypeIP6Addr, 0).Inside(subnet), b.drop())
		}
	}
	for _, f := range nftexpr.Families() {
		unknown(f.Frame(), nftexpr.In(f.Set(setContainers), f.Src()), b.drop())
	}

	global := b.Chain("from_global")
	global(nftexpr.Protocol().IsNot(unix.IPPROTO_ICMPV6), nftexpr.Accept())
	global(advert, nftexpr.GoTo("advertisement"))
	for _, routersOnly := range []byte{listenerQuery, routerAdvert, redirect} {
		global(v6.Frame(), icmpv6(routersOnly, routersOnly), nftexpr.GoTo(chainForged))
	}

	local := b.Chain("from_link_local")
	local(advert, nftexpr.GoTo("advertisement"))
	acceptDiscovery(local)
	local(nftexpr.GoTo(chainForged))

	// It must be for its own source, as those of Linux are. One lookup of the whole address
	// would do, but nft before 1.0.9 could then not load a saved copy of the host's ruleset.
	claim := b.Chain("advertisement")
	for i := range addrWords {
		claim(advert, exprs{advertised(nft.TypeClassID, 4*i).Load(1), setPriority()}, nftexpr.NotIn(setWord+strconv.Itoa(i), v6.Src(), priority()), nftexpr.GoTo(chainForged))
	}
	// None of those rules matches a fragment that ends before the address does.
	claim(advert, exprs{advertised(nft.TypeClassID, 4*(addrWords-1)).Load(1), setPriority()}, clearPriority(), nftexpr.Accept())
	claim(nftexpr.GoTo(chainForged))

	// Every kernel sends some ICMPv6 unasked, which is not worth counting.
	forged := b.Chain(chainForged)
	forged(v6.Frame(), nftexpr.Protocol().Is(unix.IPPROTO_ICMPV6), b.drop())
	forged(nftexpr.In(setForged, nftexpr.InLink()))
	forged(b.drop())
}

func acceptDiscovery(rule func(...exprs)) {
	for _, kinds := range [][2]byte{{neighborSolicit, neighborAdvert}, {listenerReport, listenerDone}, {listenerReport2, listenerReport2}} {
		rule(nftexpr.IPv6.Frame(), icmpv6(kinds[0], kinds[1]), nftexpr.Accept())
	}
}

// receivers lets a container get only the packets that are addressed to it, since those
// are the ones that were judged as its own. toAll deals with broadcast and multicast.
func (b *builder) receivers(rule func(...exprs), toAll exprs) {
	for _, f := range nftexpr.Families() {
		rule(f.Frame(), nftexpr.In(f.Set(setSources), nftexpr.OutLink(), dstMAC(), f.Dst()), nftexpr.Accept())
	}
	rule(nftexpr.EtherType(unix.ETH_P_ARP), nftexpr.Accept())
	rule(dstMAC().HasAny([]byte{1, 0, 0, 0, 0, 0}), toAll)
	v6 := nftexpr.IPv6
	rule(v6.Frame(), icmpv6(neighborSolicit, neighborAdvert), nftexpr.In(setLinkLocal, nftexpr.OutLink(), dstMAC(), v6.Dst()), nftexpr.Accept())
	rule(nftexpr.In(setPlugs, nftexpr.OutLink()), exprs{&expr.Counter{}}, b.drop())
}

// flood passes a broadcast or multicast only between containers that nothing limits.
func (b *builder) flood() {
	rule := b.Chain(chainFlood)
	acceptDiscovery(rule)
	rule(nftexpr.In(b.index.multicastSet(spec.Egress), nftexpr.InLink()), nftexpr.In(b.index.multicastSet(spec.Ingress), nftexpr.OutLink()), nftexpr.Accept())
	rule(nftexpr.In(setPlugs, nftexpr.InLink()), b.drop())
	rule(nftexpr.In(setPlugs, nftexpr.OutLink()), b.drop())
}
