package policytables

import (
	"slices"
	"strconv"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/policy"
)

// The chains of the bridge table that others refer to.
const (
	chainForged = "forgery"
	chainFlood  = "flood"
)

// bridgeTable holds the rules that tie each address to one veth, in both directions, so
// that the inet table can go by addresses. They come before br_netfilter, and before the
// bridge learns a MAC.
func bridgeTable(l *layout, domain model.Scope) *builder {
	const first = -300
	b := newBuilder(tableOf(domain.File, nft.TableFamilyBridge), l, domain)
	b.set(setPlugs, nft.TypeIFName)
	b.set(setForged, nft.TypeIFName).Counter = true
	b.set(setMACs, nft.TypeEtherAddr)
	b.set(setLinkLocal, nft.TypeIFName, nft.TypeEtherAddr, nft.TypeIP6Addr)
	for i := range addrWords {
		b.set(setWord+strconv.Itoa(i), nft.TypeIP6Addr, nft.TypeClassID)
	}
	for _, f := range families() {
		b.set(f.set(setContainers), f.addrType())
		b.set(f.set(setSources), nft.TypeIFName, nft.TypeEtherAddr, f.addrType())
	}
	for _, d := range policy.Directions() {
		b.set(l.index.multicastSet(d), nft.TypeIFName)
	}
	for _, gateway := range domain.Gateways {
		b.Elements = append(b.Elements, nftables.Element{Set: familyOf(gateway).set(setContainers), Key: key(gateway.AsSlice())})
	}
	b.senders(b.hooked("prerouting", nft.ChainHookPrerouting, first))
	b.flood()
	b.receivers(b.hooked("forward", nft.ChainHookForward, first), goOnTo(chainFlood))
	b.receivers(b.hooked("output", nft.ChainHookOutput, first), accept())
	return b
}

// senders lets a container speak only with its own MAC and addresses, and only IP and
// ARP without a VLAN tag.
func (b *builder) senders(rule func(...exprs)) {
	v4, v6, arp := family(model.IPv4), family(model.IPv6), etherType(unix.ETH_P_ARP)
	owns := func(set string, addr field) exprs { return in(set, inLink(), srcMAC(), addr) }
	advert := slices.Concat(v6.frame(), icmpv6(neighborAdvert, neighborAdvert))

	rule(v4.frame(), owns(v4.set(setSources), v4.src()), accept())
	rule(v6.frame(), owns(v6.set(setSources), v6.src()), goOnTo("from_global"))
	rule(v6.frame(), owns(setLinkLocal, v6.src()), goOnTo("from_link_local"))
	rule(arp, owns(v4.set(setSources), arpSender()), accept())
	rule(in(setPlugs, inLink()), goOnTo(chainForged))
	// A veth that is not known yet may not pose as one that is, or as a gateway.
	rule(inLink().isVeth(), goOnTo("from_unknown"))

	unknown := b.chain("from_unknown")
	unknown(in(setMACs, srcMAC()), b.drop())
	unknown(arp, in(v4.set(setContainers), arpSender()), b.drop())
	for _, subnet := range b.domain.Subnets {
		if subnet.Addr().Is6() {
			unknown(advert, advertised(nft.TypeIP6Addr, 0).within(netipx.RangeOfPrefix(subnet)), b.drop())
		}
	}
	for _, f := range families() {
		unknown(f.frame(), in(f.set(setContainers), f.src()), b.drop())
	}

	global := b.chain("from_global")
	global(protocol().isNot(unix.IPPROTO_ICMPV6), accept())
	global(advert, goOnTo("advertisement"))
	for _, routersOnly := range []byte{listenerQuery, routerAdvert, redirect} {
		global(v6.frame(), icmpv6(routersOnly, routersOnly), goOnTo(chainForged))
	}

	local := b.chain("from_link_local")
	local(advert, goOnTo("advertisement"))
	acceptDiscovery(local)
	local(goOnTo(chainForged))

	// It must be for its own source, as those of Linux are. One lookup of the whole address
	// would do, but nft before 1.0.9 could then not load a saved copy of the host's ruleset.
	claim := b.chain("advertisement")
	for i := range addrWords {
		claim(advert, exprs{advertised(nft.TypeClassID, 4*i).load(1), setPriority()}, notIn(setWord+strconv.Itoa(i), v6.src(), priority()), goOnTo(chainForged))
	}
	// None of those rules matches a fragment that ends before the address does.
	claim(advert, exprs{advertised(nft.TypeClassID, 4*(addrWords-1)).load(1), setPriority()}, clearPriority(), accept())
	claim(goOnTo(chainForged))

	// Every kernel sends some ICMPv6 unasked, which is not worth counting.
	forged := b.chain(chainForged)
	forged(v6.frame(), protocol().is(unix.IPPROTO_ICMPV6), b.drop())
	forged(in(setForged, inLink()))
	forged(b.drop())
}

func acceptDiscovery(rule func(...exprs)) {
	for _, kinds := range [][2]byte{{neighborSolicit, neighborAdvert}, {listenerReport, listenerDone}, {listenerReport2, listenerReport2}} {
		rule(family(model.IPv6).frame(), icmpv6(kinds[0], kinds[1]), accept())
	}
}

// receivers lets a container get only the packets that are addressed to it, since those
// are the ones that were judged as its own. toAll deals with broadcast and multicast.
func (b *builder) receivers(rule func(...exprs), toAll exprs) {
	for _, f := range families() {
		rule(f.frame(), in(f.set(setSources), outLink(), dstMAC(), f.dst()), accept())
	}
	rule(etherType(unix.ETH_P_ARP), accept())
	rule(dstMAC().hasAny([]byte{1, 0, 0, 0, 0, 0}), toAll)
	v6 := family(model.IPv6)
	rule(v6.frame(), icmpv6(neighborSolicit, neighborAdvert), in(setLinkLocal, outLink(), dstMAC(), v6.dst()), accept())
	rule(in(setPlugs, outLink()), exprs{&expr.Counter{}}, b.drop())
}

// flood passes a broadcast or multicast only between containers that nothing limits.
func (b *builder) flood() {
	rule := b.chain(chainFlood)
	acceptDiscovery(rule)
	rule(in(b.index.multicastSet(policy.Egress), inLink()), in(b.index.multicastSet(policy.Ingress), outLink()), accept())
	rule(in(setPlugs, inLink()), b.drop())
	rule(in(setPlugs, outLink()), b.drop())
}
