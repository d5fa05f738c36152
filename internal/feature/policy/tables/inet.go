package tables

import (
	"fmt"
	"slices"
	"strconv"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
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
func inetTable(l *layout, domain model.Domain) *builder {
	const beforeFilters = -140
	b := newBuilder(tableOf(domain.File, nft.TableFamilyINet), l, domain)
	b.inetSets()
	b.discovery()
	b.screen()
	b.isolate()
	for _, d := range spec.Directions() {
		b.deny(d)
	}
	input := b.Hooked("input", nft.ChainHookInput, beforeFilters)
	if len(domain.PTP) > 0 {
		// Before connection tracking, which a forged packet could mislead.
		b.Hooked("prerouting", nft.ChainHookPrerouting, *nft.ChainPriorityRaw)(b.veths())
	} else {
		input(packetType().Is(unix.PACKET_MULTICAST), b.veths())
	}
	b.egress(input, "to_host", spec.HostPeer)
	b.egress(b.Hooked("forward_out", nft.ChainHookForward, beforeFilters), "from_job", spec.JobPeer, spec.CIDRPeer)
	b.ingress(b.Hooked("forward_in", nft.ChainHookForward, beforeFilters+1))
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
	b.Set(setPlugs, nft.TypeIFName)
	b.Set(setForged, nft.TypeIFName).Counter = true
	for _, f := range nftexpr.Families() {
		b.Set(f.Set(setContainers), f.AddrType())
		b.Set(f.Set(setOrigins), nft.TypeIFName, f.AddrType())
	}
	for _, f := range b.served() {
		addr := f.AddrType()
		b.Set(f.Set(setIdentified), addr)
		b.Set(f.Set(setSelf), addr, addr)
		for _, d := range spec.Directions() {
			b.Set(f.Set(setDenied+d.String()), addr).Counter = true
		}
		for _, flows := range []*nft.Set{
			b.Set(f.Set(setFlows), addr, addr, nft.TypeInetProto, nft.TypeInetService),
			b.Set(f.Set(setPortlessFlows), addr, addr, nft.TypeInetProto),
		} {
			flows.Dynamic, flows.HasTimeout, flows.Timeout, flows.Size = true, true, FlowMemory, maxFlows
		}
		for i := 0; i < namespaceHalves && b.IsolateNamespaces; i++ {
			b.Set(f.Set(setInNamespace+strconv.Itoa(i)), addr, nft.TypeClassID)
			of := b.Set(f.Set(setNamespaceOf+strconv.Itoa(i)), addr)
			of.IsMap, of.DataType = true, nft.TypeClassID
		}
		b.remoteSets(f)
		named := map[string]bool{}
		for _, g := range b.groups {
			if !named[g.set()] {
				named[g.set()] = true
				b.Set(f.Set(g.set()), addr)
			}
		}
	}
}

// discovery accepts what IPv6 needs to find a neighbour, and cannot leave the link.
func (b *builder) discovery() {
	const hopLimitOffset, neverRouted = 7, 255
	rule, v6 := b.Chain(chainDiscovery), nftexpr.IPv6
	hopLimit := nftexpr.Payload(nft.TypeInetProto, expr.PayloadBaseNetworkHeader, hopLimitOffset)
	rule(v6.Packet(), icmpv6(neighborSolicit, neighborAdvert), hopLimit.Is(neverRouted), nftexpr.Accept())
	onLink := v6.Dst().Is(0xff, 0x02)
	rule(v6.Packet(), onLink, icmpv6(listenerReport, listenerDone), nftexpr.Accept())
	rule(v6.Packet(), onLink, icmpv6(listenerReport2, listenerReport2), nftexpr.Accept())

	rule = b.Chain(chainClosed)
	rule(nftexpr.Jump(chainDiscovery))
	rule(exprs{&expr.Counter{}}, b.drop())
}

// screen stops a container that is not known yet, and anyone else who uses the address
// of one that is.
func (b *builder) screen() {
	rule := b.Chain(chainScreen)
	for _, f := range nftexpr.Families() {
		rule(f.Packet(), nftexpr.In(f.Set(setOrigins), nftexpr.InLink(), f.Src()), nftexpr.Return())
		rule(f.Packet(), nftexpr.In(f.Set(setContainers), f.Src()), nftexpr.GoTo(chainClosed))
	}
	for _, bridge := range b.domain.Bridges {
		rule(nftexpr.InLink().Is(nftexpr.LinkName(bridge)...), nftexpr.GoTo(chainClosed))
	}
	for _, subnet := range b.domain.Subnets {
		f := nftexpr.FamilyOf(subnet.Addr())
		rule(isVeth(nftexpr.InLink()), f.Packet(), f.Src().Inside(subnet), nftexpr.GoTo(chainClosed))
	}
}

// veths checks the packets that reach the host straight from a veth: all of ptp's, and any
// that a bridge hands over unfiltered because it is addressed to 01:80:c2:00:00:0x. It
// returns the end of the rule that leads there.
func (b *builder) veths() exprs {
	const name = "from_veth"
	rule := b.Chain(name)
	rule(nftexpr.IPv6.Packet(), icmpv6(routerSolicit, routerAdvert), b.drop())
	for _, f := range nftexpr.Families() {
		rule(f.Packet(), nftexpr.In(f.Set(setOrigins), nftexpr.InLink(), f.Src()), nftexpr.Accept())
	}
	rule(nftexpr.Jump(chainDiscovery))
	rule(nftexpr.In(setForged, nftexpr.InLink()))
	rule(b.drop())
	return append(nftexpr.In(setPlugs, nftexpr.InLink()), nftexpr.GoTo(name)...)
}

func packetType() field { return nftexpr.Meta(nft.TypePktType, expr.MetaKeyPKTTYPE) }

// egress fills a base chain. kinds are the peers that a packet there can be going to.
func (b *builder) egress(rule func(...exprs), limitedChain string, kinds ...spec.PeerKind) {
	if !b.Audit {
		rule(nftexpr.Conn(expr.CtKeyMARK).Is(nftexpr.Native(EndedMark)...), nftexpr.Protocol().Is(unix.IPPROTO_TCP), exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	}
	rule(nftexpr.Established(), nftexpr.Accept())
	rule(nftexpr.Jump(chainScreen))
	for _, f := range b.served() {
		if slices.Contains(kinds, spec.JobPeer) {
			b.toRemote(rule, f)
		}
		name := f.Set(limitedChain)
		rule(f.Packet(), nftexpr.In(f.Set(b.limited[spec.Egress].set()), f.Src()), nftexpr.GoTo(name))
		limited := b.Chain(name)
		for _, kind := range append(kinds, spec.AnyPeer) {
			b.grants(limited, f, spec.Egress, kind)
		}
		limited(nftexpr.GoTo(chainDeny + spec.Egress.String()))
	}
}

func (b *builder) ingress(rule func(...exprs)) {
	rule(nftexpr.Established(), nftexpr.Accept())
	for _, f := range b.served() {
		b.fromRemote(rule, f)
		name := f.Set("to_job")
		rule(f.Packet(), nftexpr.In(f.Set(setIdentified), f.Dst()), nftexpr.GoTo(name))
		job := b.Chain(name)
		b.grants(job, f, spec.Ingress, spec.JobPeer)
		if b.IsolateNamespaces {
			job(f.Packet(), nftexpr.In(f.Set(setIdentified), f.Src()), nftexpr.Jump(f.Set(chainIsolate)))
		}
		job(f.Packet(), nftexpr.NotIn(f.Set(b.limited[spec.Ingress].set()), f.Dst()), nftexpr.Accept())
		b.grants(job, f, spec.Ingress, spec.AnyPeer)
		b.grants(job, f, spec.Ingress, spec.CIDRPeer)
		job(nftexpr.GoTo(chainDeny + spec.Ingress.String()))
		rule(f.Packet(), nftexpr.In(f.Set(setContainers), f.Dst()), nftexpr.Accept())
	}
	// What is left is for no container that is known. The bridge table, which sees each
	// receiver, decides on a broadcast.
	for _, bridge := range b.domain.Bridges {
		rule(nftexpr.OutLink().Is(nftexpr.LinkName(bridge)...), packetType().IsNot(unix.PACKET_BROADCAST), packetType().IsNot(unix.PACKET_MULTICAST), nftexpr.GoTo(chainClosed))
	}
	for _, subnet := range b.domain.PTP {
		f := nftexpr.FamilyOf(subnet.Addr())
		rule(isVeth(nftexpr.OutLink()), f.Packet(), f.Dst().Inside(subnet), nftexpr.GoTo(chainClosed))
	}
}

// isolate denies a packet between two namespaces.
func (b *builder) isolate() {
	if !b.IsolateNamespaces {
		return
	}
	for _, f := range b.served() {
		b.sameNamespace(b.Chain(f.Set(chainIsolate)), f, f.Src(), setInNamespace, f.Dst())
	}
}

// sameNamespace denies a packet unless sets have the other end in the namespace of a
// container of this node. nftables cannot compare two lookups, so that namespace is carried
// to the second in the packet's priority, which the veth that it is about to cross would
// clear anyway.
func (b *builder) sameNamespace(rule func(...exprs), f family, local field, sets string, other field) {
	for i := range namespaceHalves {
		half := strconv.Itoa(i)
		lookUp := &expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: f.Set(setNamespaceOf + half)}
		rule(f.Packet(), exprs{local.Load(1), lookUp, setPriority()}, nftexpr.NotIn(f.Set(sets+half), other, priority()),
			clearPriority(), nftexpr.GoTo(chainDeny+spec.Ingress.String()))
	}
	rule(clearPriority())
}

// ends returns the address of the container that a direction is about, and its peer's.
func ends(f family, d spec.Direction) (own, peer field) {
	if d == spec.Ingress {
		return f.Dst(), f.Src()
	}
	return f.Src(), f.Dst()
}

// grants adds rules that accept what the entries list for one kind of peer.
func (b *builder) grants(rule func(...exprs), f family, d spec.Direction, kind spec.PeerKind) {
	b.grantsAmong("", rule, f, d, kind)
}

// grantsAmong takes the prefix of the sets in which jobs are looked up as peers.
func (b *builder) grantsAmong(prefix string, rule func(...exprs), f family, d spec.Direction, kind spec.PeerKind) {
	own, peer := ends(f, d)
	for i, bucket := range b.buckets[d][kind] {
		name := f.Set(fmt.Sprintf("%s%s_%s%d", prefix, d, [...]string{"any", "job", "cidr", "host"}[kind], i))
		var notContainer exprs
		if kind == spec.CIDRPeer {
			notContainer = nftexpr.NotIn(f.Set(setContainers), peer)
		}
		rule(f.Packet(), nftexpr.In(f.Set(bucket.subjects.set()), own), notContainer, nftexpr.Jump(name))
		if b.HasChain(name) {
			continue
		}
		listed := b.Chain(name)
		for _, g := range bucket.grants {
			subject := nftexpr.In(f.Set(g.subject.set()), own)
			switch kind {
			case spec.JobPeer:
				listed(f.Packet(), subject, nftexpr.In(f.Set(prefix+g.peers.set()), peer), b.acceptPorts(g.ports))
			case spec.CIDRPeer:
				for _, r := range g.peer.Ranges {
					if nftexpr.FamilyOf(r.From()) == f {
						listed(f.Packet(), peer.Within(r), subject, b.acceptPorts(g.ports))
					}
				}
			default:
				listed(f.Packet(), subject, b.acceptPorts(g.ports))
			}
		}
	}
}

// acceptPorts returns the end of a rule. Several ranges get a chain, so that the number
// of rules is the sum of peers and ports and not their product.
func (b *builder) acceptPorts(ports spec.Ports) exprs {
	one := func(r spec.PortRange) exprs {
		return slices.Concat(nftexpr.Protocol().Is(byte(r.First.Protocol())), nftexpr.DstPort().Between(nftexpr.Big16(r.First.Number()), nftexpr.Big16(r.Last.Number())), nftexpr.Accept())
	}
	switch {
	case ports.All():
		return nftexpr.Accept()
	case len(ports) == 1:
		return one(ports[0])
	}
	name := "ports_" + shortHash(ports.String())
	if !b.HasChain(name) {
		rule := b.Chain(name)
		for _, r := range ports {
			rule(one(r))
		}
	}
	return nftexpr.Jump(name)
}

// deny counts, notes and drops a packet, unless it is one that no policy can forbid.
func (b *builder) deny(d spec.Direction) {
	rule := b.Chain(chainDeny + d.String())
	rule(nftexpr.Jump(chainDiscovery))
	for _, f := range b.served() {
		own, _ := ends(f, d)
		rule(f.Packet(), nftexpr.In(f.Set(setSelf), f.Src(), f.Dst()), nftexpr.Accept())
		rule(f.Packet(), nftexpr.In(f.Set(setDenied+d.String()), own))
		note := func(set string, fields ...field) exprs {
			return append(nftexpr.Concatenate(fields...), &expr.Dynset{
				SrcRegKey: 1, SetName: f.Set(set), Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: exprs{&expr.Counter{}},
			})
		}
		var portless exprs
		for _, p := range spec.PortProtocols() {
			rule(f.Packet(), nftexpr.Protocol().Is(byte(p)), note(setFlows, f.Src(), f.Dst(), nftexpr.Protocol(), nftexpr.DstPort()))
			portless = append(portless, nftexpr.Protocol().IsNot(byte(p))...)
		}
		rule(f.Packet(), portless, note(setPortlessFlows, f.Src(), f.Dst(), nftexpr.Protocol()))
	}
	if b.Audit {
		rule(exprs{
			&expr.Limit{Type: expr.LimitTypePkts, Rate: 10, Unit: expr.LimitTimeSecond, Burst: 50},
			&expr.Log{Key: 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_LEVEL, Level: expr.LogLevelInfo, Data: []byte("nomad-bridge-cni audit " + d.String() + ": ")},
		})
	}
	rule(b.drop())
}
