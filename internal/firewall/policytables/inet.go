package policytables

import (
	"fmt"
	"slices"
	"strconv"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/policy"
)

// EndedMark is the connection mark of a TCP connection that a policy has ended. If its
// entry were deleted instead, the server's next packet would start a new one.
const EndedMark uint32 = 0x6e626370

// The chains of the inet table that others refer to.
const (
	chainScreen    = "screen"
	chainClosed    = "closed"
	chainDiscovery = "discovery"
	chainIsolate   = "isolate"
	chainDeny      = "deny_"
)

// inetTable holds the rules that judge connections. They come after any DNAT, and
// before the chains in which a host's firewall accepts.
func inetTable(l *layout, domain model.Scope) *builder {
	const beforeFilters = -140
	b := newBuilder(tableOf(domain.File, nft.TableFamilyINet), l, domain)
	b.inetSets()
	b.discovery()
	b.screen()
	b.isolate()
	for _, d := range policy.Directions() {
		b.deny(d)
	}
	input := b.hooked("input", nft.ChainHookInput, beforeFilters)
	if len(domain.PTP) > 0 {
		// Before connection tracking, which a forged packet could mislead.
		b.hooked("prerouting", nft.ChainHookPrerouting, *nft.ChainPriorityRaw)(b.veths())
	} else {
		input(packetType().is(unix.PACKET_MULTICAST), b.veths())
	}
	b.egress(input, "to_host", policy.HostPeer)
	b.egress(b.hooked("forward_out", nft.ChainHookForward, beforeFilters), "from_job", policy.JobPeer, policy.CIDRPeer)
	b.ingress(b.hooked("forward_in", nft.ChainHookForward, beforeFilters+1))
	return b
}

// served returns the families in which containers have addresses.
func (b *builder) served() (served []family) {
	for _, f := range b.domain.Families {
		served = append(served, family(f))
	}
	return served
}

func (b *builder) inetSets() {
	b.set(setPlugs, nft.TypeIFName)
	b.set(setForged, nft.TypeIFName).Counter = true
	for _, f := range families() {
		b.set(f.set(setContainers), f.addrType())
		b.set(f.set(setOrigins), nft.TypeIFName, f.addrType())
	}
	for _, f := range b.served() {
		addr := f.addrType()
		b.set(f.set(setIdentified), addr)
		b.set(f.set(setSelf), addr, addr)
		for _, d := range policy.Directions() {
			b.set(f.set(setDenied+d.String()), addr).Counter = true
		}
		for _, flows := range []*nft.Set{
			b.set(f.set(setFlows), addr, addr, nft.TypeInetProto, nft.TypeInetService),
			b.set(f.set(setPortlessFlows), addr, addr, nft.TypeInetProto),
		} {
			flows.Dynamic, flows.HasTimeout, flows.Timeout, flows.Size = true, true, FlowMemory, maxFlows
		}
		for i := 0; i < namespaceHalves && b.IsolateNamespaces; i++ {
			b.set(f.set(setInNamespace+strconv.Itoa(i)), addr, nft.TypeClassID)
			of := b.set(f.set(setNamespaceOf+strconv.Itoa(i)), addr)
			of.IsMap, of.DataType = true, nft.TypeClassID
		}
		named := map[string]bool{}
		for _, g := range b.groups {
			if !named[g.set()] {
				named[g.set()] = true
				b.set(f.set(g.set()), addr)
			}
		}
	}
}

// discovery accepts what IPv6 needs to find a neighbour, and cannot leave the link.
func (b *builder) discovery() {
	const hopLimitOffset, neverRouted = 7, 255
	rule, v6 := b.chain(chainDiscovery), family(model.IPv6)
	hopLimit := payload(nft.TypeInetProto, expr.PayloadBaseNetworkHeader, hopLimitOffset)
	rule(v6.packet(), icmpv6(neighborSolicit, neighborAdvert), hopLimit.is(neverRouted), accept())
	onLink := v6.dst().is(0xff, 0x02)
	rule(v6.packet(), onLink, icmpv6(listenerReport, listenerDone), accept())
	rule(v6.packet(), onLink, icmpv6(listenerReport2, listenerReport2), accept())

	rule = b.chain(chainClosed)
	rule(jump(chainDiscovery))
	rule(exprs{&expr.Counter{}}, b.drop())
}

// screen stops a container that is not known yet, and anyone else who uses the address
// of one that is.
func (b *builder) screen() {
	rule := b.chain(chainScreen)
	for _, f := range families() {
		rule(f.packet(), in(f.set(setOrigins), inLink(), f.src()), back())
		rule(f.packet(), in(f.set(setContainers), f.src()), goOnTo(chainClosed))
	}
	for _, bridge := range b.domain.Bridges {
		rule(inLink().is(linkName(bridge)...), goOnTo(chainClosed))
	}
	for _, subnet := range b.domain.Subnets {
		f := familyOf(subnet.Addr())
		rule(inLink().isVeth(), f.packet(), f.src().within(netipx.RangeOfPrefix(subnet)), goOnTo(chainClosed))
	}
}

// veths checks the packets that reach the host straight from a veth: all of ptp's, and any
// that a bridge hands over unfiltered because it is addressed to 01:80:c2:00:00:0x. It
// returns the end of the rule that leads there.
func (b *builder) veths() exprs {
	const name = "from_veth"
	rule := b.chain(name)
	rule(family(model.IPv6).packet(), icmpv6(routerSolicit, routerAdvert), b.drop())
	for _, f := range families() {
		rule(f.packet(), in(f.set(setOrigins), inLink(), f.src()), accept())
	}
	rule(jump(chainDiscovery))
	rule(in(setForged, inLink()))
	rule(b.drop())
	return append(in(setPlugs, inLink()), goOnTo(name)...)
}

func ct(key expr.CtKey) field {
	return field{nft.TypeMark, func(register uint32) expr.Any { return &expr.Ct{Key: key, Register: register} }}
}

func packetType() field { return meta(nft.TypePktType, expr.MetaKeyPKTTYPE) }

func established() exprs {
	return ct(expr.CtKeySTATE).hasAny(native(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED))
}

// egress fills a base chain. kinds are the peers that a packet there can be going to.
func (b *builder) egress(rule func(...exprs), limitedChain string, kinds ...policy.PeerKind) {
	if !b.Audit {
		rule(ct(expr.CtKeyMARK).is(native(EndedMark)...), protocol().is(unix.IPPROTO_TCP), exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	}
	rule(established(), accept())
	rule(jump(chainScreen))
	for _, f := range b.served() {
		name := f.set(limitedChain)
		rule(f.packet(), in(f.set(b.limited[policy.Egress].set()), f.src()), goOnTo(name))
		limited := b.chain(name)
		for _, kind := range append(kinds, policy.AnyPeer) {
			b.grants(limited, f, policy.Egress, kind)
		}
		limited(goOnTo(chainDeny + policy.Egress.String()))
	}
}

func (b *builder) ingress(rule func(...exprs)) {
	rule(established(), accept())
	for _, f := range b.served() {
		name := f.set("to_job")
		rule(f.packet(), in(f.set(setIdentified), f.dst()), goOnTo(name))
		job := b.chain(name)
		b.grants(job, f, policy.Ingress, policy.JobPeer)
		if b.IsolateNamespaces {
			job(f.packet(), in(f.set(setIdentified), f.src()), jump(f.set(chainIsolate)))
		}
		job(f.packet(), notIn(f.set(b.limited[policy.Ingress].set()), f.dst()), accept())
		b.grants(job, f, policy.Ingress, policy.AnyPeer)
		b.grants(job, f, policy.Ingress, policy.CIDRPeer)
		job(goOnTo(chainDeny + policy.Ingress.String()))
		rule(f.packet(), in(f.set(setContainers), f.dst()), accept())
	}
	// What is left is for no container that is known. The bridge table, which sees each
	// receiver, decides on a broadcast.
	for _, bridge := range b.domain.Bridges {
		rule(outLink().is(linkName(bridge)...), packetType().isNot(unix.PACKET_BROADCAST), packetType().isNot(unix.PACKET_MULTICAST), goOnTo(chainClosed))
	}
	for _, subnet := range b.domain.PTP {
		f := familyOf(subnet.Addr())
		rule(outLink().isVeth(), f.packet(), f.dst().within(netipx.RangeOfPrefix(subnet)), goOnTo(chainClosed))
	}
}

// isolate denies a packet between two namespaces. nftables cannot compare two lookups, so
// the source's namespace is carried to the second in the packet's priority, which the
// veth that it is about to cross would clear anyway.
func (b *builder) isolate() {
	if !b.IsolateNamespaces {
		return
	}
	for _, f := range b.served() {
		rule := b.chain(f.set(chainIsolate))
		for i := range namespaceHalves {
			half := strconv.Itoa(i)
			lookUp := &expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: f.set(setNamespaceOf + half)}
			rule(f.packet(), exprs{f.src().load(1), lookUp, setPriority()}, notIn(f.set(setInNamespace+half), f.dst(), priority()),
				clearPriority(), goOnTo(chainDeny+policy.Ingress.String()))
		}
		rule(clearPriority())
	}
}

// ends returns the address of the container that a direction is about, and its peer's.
func (f family) ends(d policy.Direction) (own, peer field) {
	if d == policy.Ingress {
		return f.dst(), f.src()
	}
	return f.src(), f.dst()
}

// grants adds rules that accept what the entries list for one kind of peer.
func (b *builder) grants(rule func(...exprs), f family, d policy.Direction, kind policy.PeerKind) {
	own, peer := f.ends(d)
	for i, bucket := range b.buckets[d][kind] {
		name := f.set(fmt.Sprintf("%s_%s%d", d, [...]string{"any", "job", "cidr", "host"}[kind], i))
		var notContainer exprs
		if kind == policy.CIDRPeer {
			notContainer = notIn(f.set(setContainers), peer)
		}
		rule(f.packet(), in(f.set(bucket.subjects.set()), own), notContainer, jump(name))
		if _, filled := b.chains[name]; filled {
			continue
		}
		listed := b.chain(name)
		for _, g := range bucket.grants {
			subject := in(f.set(g.subject.set()), own)
			switch kind {
			case policy.JobPeer:
				listed(f.packet(), subject, in(f.set(g.peers.set()), peer), b.acceptPorts(g.ports))
			case policy.CIDRPeer:
				for _, r := range g.peer.Ranges {
					if familyOf(r.From()) == f {
						listed(f.packet(), peer.within(r), subject, b.acceptPorts(g.ports))
					}
				}
			default:
				listed(f.packet(), subject, b.acceptPorts(g.ports))
			}
		}
	}
}

// acceptPorts returns the end of a rule. Several ranges get a chain, so that the number
// of rules is the sum of peers and ports and not their product.
func (b *builder) acceptPorts(ports policy.Ports) exprs {
	one := func(r policy.PortRange) exprs {
		return slices.Concat(protocol().is(byte(r.First.Protocol())), dstPort().between(big16(r.First.Number()), big16(r.Last.Number())), accept())
	}
	switch {
	case ports.All():
		return accept()
	case len(ports) == 1:
		return one(ports[0])
	}
	name := "ports_" + shortHash(ports.String())
	if _, filled := b.chains[name]; !filled {
		rule := b.chain(name)
		for _, r := range ports {
			rule(one(r))
		}
	}
	return jump(name)
}

// deny counts, notes and drops a packet, unless it is one that no policy can forbid.
func (b *builder) deny(d policy.Direction) {
	rule := b.chain(chainDeny + d.String())
	rule(jump(chainDiscovery))
	for _, f := range b.served() {
		own, _ := f.ends(d)
		rule(f.packet(), in(f.set(setSelf), f.src(), f.dst()), accept())
		rule(f.packet(), in(f.set(setDenied+d.String()), own))
		note := func(set string, fields ...field) exprs {
			return append(concatenate(fields...), &expr.Dynset{
				SrcRegKey: 1, SetName: f.set(set), Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: exprs{&expr.Counter{}},
			})
		}
		var portless exprs
		for _, p := range policy.PortProtocols() {
			rule(f.packet(), protocol().is(byte(p)), note(setFlows, f.src(), f.dst(), protocol(), dstPort()))
			portless = append(portless, protocol().isNot(byte(p))...)
		}
		rule(f.packet(), portless, note(setPortlessFlows, f.src(), f.dst(), protocol()))
	}
	if b.Audit {
		rule(exprs{
			&expr.Limit{Type: expr.LimitTypePkts, Rate: 10, Unit: expr.LimitTimeSecond, Burst: 50},
			&expr.Log{Key: 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_LEVEL, Level: expr.LogLevelInfo, Data: []byte("nomad-bridge-cni audit " + d.String() + ": ")},
		})
	}
	rule(b.drop())
}
