package tables

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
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

// inetTable adds the rules that judge connections. They come after any DNAT, and
// before the chains in which a host's firewall accepts.
func (b *builder) inetTable() {
	const beforeFilters = -140
	b.inetSets()
	b.discovery()
	b.screen()
	b.isolate()
	for _, d := range spec.Directions() {
		b.deny(d)
	}
	input := b.Hooked("input", nftables.ChainHookInput, beforeFilters)
	if len(b.domain.PTP) > 0 {
		// Before connection tracking, which a forged packet could mislead.
		b.Hooked("prerouting", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)(b.veths())
	} else {
		input(packetType().Is(unix.PACKET_MULTICAST), b.veths())
	}
	b.egress(input, "to_host", spec.HostPeer)
	b.egress(b.Hooked("forward_out", nftables.ChainHookForward, beforeFilters), "from_job", spec.JobPeer, spec.CIDRPeer)
	b.ingress(b.Hooked("forward_in", nftables.ChainHookForward, beforeFilters+1))
}

// served returns the families in which containers have addresses.
func (b *builder) served() (served []nft.Family) {
	for _, f := range b.domain.Families {
		served = append(served, nft.Family(f))
	}
	return served
}

func (b *builder) inetSets() {
	b.Set(setVeths, nftables.TypeIFName)
	b.Set(setForged, nftables.TypeIFName).Counter = true
	for _, f := range nft.Families() {
		b.Set(f.Set(setContainers), f.AddrType())
		b.Set(f.Set(setOrigins), nftables.TypeIFName, f.AddrType())
	}
	for _, f := range b.served() {
		addr := f.AddrType()
		b.Set(f.Set(setIdentified), addr)
		b.Set(f.Set(setSelf), addr, addr)
		for _, d := range spec.Directions() {
			b.Set(f.Set(setDenied+d.String()), addr).Counter = true
		}
		for _, flows := range []*nft.Set{
			b.Set(f.Set(setFlows), addr, addr, nftables.TypeInetProto, nftables.TypeInetService),
			b.Set(f.Set(setPortlessFlows), addr, addr, nftables.TypeInetProto),
		} {
			flows.Timeout = FlowMemory
			flows.Size = maxFlows
		}
		for i := 0; i < namespaceHalves && b.IsolateNamespaces; i++ {
			b.Set(f.Set(setInNamespace+strconv.Itoa(i)), addr, nftables.TypeClassID)
			b.Set(f.Set(setNamespaceOf+strconv.Itoa(i)), addr).Value = nftables.TypeClassID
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
	rule, v6 := b.Chain(chainDiscovery), nft.IPv6
	hopLimit := nft.Payload(nftables.TypeInetProto, expr.PayloadBaseNetworkHeader, hopLimitOffset)
	rule(v6.Packet(), icmpv6(neighborSolicit, neighborAdvert), hopLimit.Is(neverRouted), nft.Accept())
	onLink := v6.Dst().Is(0xff, 0x02)
	rule(v6.Packet(), onLink, icmpv6(listenerReport, listenerDone), nft.Accept())
	rule(v6.Packet(), onLink, icmpv6(listenerReport2, listenerReport2), nft.Accept())

	rule = b.Chain(chainClosed)
	rule(nft.Jump(chainDiscovery))
	rule(nft.Count(), b.drop())
}

// screen stops a container that is not known yet, and anyone else who uses the address
// of one that is.
func (b *builder) screen() {
	rule := b.Chain(chainScreen)
	for _, f := range nft.Families() {
		rule(f.Packet(), nft.In(f.Set(setOrigins), nft.InLink(), f.Src()), nft.Return())
		rule(f.Packet(), nft.In(f.Set(setContainers), f.Src()), nft.GoTo(chainClosed))
	}
	for _, bridge := range b.domain.Bridges {
		rule(nft.InLink().Is(nft.LinkName(bridge)...), nft.GoTo(chainClosed))
	}
	for _, subnet := range b.domain.Subnets {
		f := nft.FamilyOf(subnet.Addr())
		rule(isVeth(nft.InLink()), f.Packet(), f.Src().Inside(subnet), nft.GoTo(chainClosed))
	}
}

// veths checks the packets that reach the host straight from a veth: all of ptp's, and any
// that a bridge hands over unfiltered because it is addressed to 01:80:c2:00:00:0x. It
// returns the end of the rule that leads there.
func (b *builder) veths() nft.Exprs {
	const name = "from_veth"
	rule := b.Chain(name)
	rule(nft.IPv6.Packet(), icmpv6(routerSolicit, routerAdvert), b.drop())
	for _, f := range nft.Families() {
		rule(f.Packet(), nft.In(f.Set(setOrigins), nft.InLink(), f.Src()), nft.Accept())
	}
	rule(nft.Jump(chainDiscovery))
	rule(nft.In(setForged, nft.InLink()))
	rule(b.drop())
	return append(nft.In(setVeths, nft.InLink()), nft.GoTo(name)...)
}

func packetType() nft.Field { return nft.Meta(nftables.TypePktType, expr.MetaKeyPKTTYPE) }

// egress fills a base chain. kinds are the peers that a packet there can be going to.
func (b *builder) egress(rule nft.AddRule, limitedChain string, kinds ...spec.PeerKind) {
	if !b.Audit {
		rule(nft.Tracked(expr.CtKeyMARK).Is(nft.Native(EndedMark)...), nft.Protocol().Is(unix.IPPROTO_TCP), nft.Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	}
	rule(nft.Established(), nft.Accept())
	rule(nft.Jump(chainScreen))
	for _, f := range b.served() {
		if slices.Contains(kinds, spec.JobPeer) {
			b.toRemote(rule, f)
		}
		name := f.Set(limitedChain)
		rule(f.Packet(), nft.In(f.Set(b.limited[spec.Egress].set()), f.Src()), nft.GoTo(name))
		limited := b.Chain(name)
		for _, kind := range append(kinds, spec.AnyPeer) {
			b.grants(limited, f, spec.Egress, kind)
		}
		limited(nft.GoTo(chainDeny + spec.Egress.String()))
	}
}

func (b *builder) ingress(rule nft.AddRule) {
	rule(nft.Established(), nft.Accept())
	for _, f := range b.served() {
		b.fromRemote(rule, f)
		name := f.Set("to_job")
		rule(f.Packet(), nft.In(f.Set(setIdentified), f.Dst()), nft.GoTo(name))
		job := b.Chain(name)
		b.grants(job, f, spec.Ingress, spec.JobPeer)
		if b.IsolateNamespaces {
			job(f.Packet(), nft.In(f.Set(setIdentified), f.Src()), nft.Jump(f.Set(chainIsolate)))
		}
		job(f.Packet(), nft.NotIn(f.Set(b.limited[spec.Ingress].set()), f.Dst()), nft.Accept())
		b.grants(job, f, spec.Ingress, spec.AnyPeer)
		b.grants(job, f, spec.Ingress, spec.CIDRPeer)
		job(nft.GoTo(chainDeny + spec.Ingress.String()))
		rule(f.Packet(), nft.In(f.Set(setContainers), f.Dst()), nft.Accept())
	}
	// What is left is for no container that is known. The bridge table, which sees each
	// receiver, decides on a broadcast.
	for _, bridge := range b.domain.Bridges {
		rule(nft.OutLink().Is(nft.LinkName(bridge)...), packetType().IsNot(unix.PACKET_BROADCAST), packetType().IsNot(unix.PACKET_MULTICAST), nft.GoTo(chainClosed))
	}
	for _, subnet := range b.domain.PTP {
		f := nft.FamilyOf(subnet.Addr())
		rule(isVeth(nft.OutLink()), f.Packet(), f.Dst().Inside(subnet), nft.GoTo(chainClosed))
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
func (b *builder) sameNamespace(rule nft.AddRule, f nft.Family, local nft.Field, sets string, other nft.Field) {
	for i := range namespaceHalves {
		half := strconv.Itoa(i)
		namespace := local.Through(f.Set(setNamespaceOf+half), nftables.TypeClassID)
		differs := nft.NotIn(f.Set(sets+half), other, priority())
		rule(f.Packet(), setPriority(namespace), differs, clearPriority(), nft.GoTo(chainDeny+spec.Ingress.String()))
	}
	rule(clearPriority())
}

// ends returns the address of the container that a direction is about, and its peer's.
func ends(f nft.Family, d spec.Direction) (own, peer nft.Field) {
	if d == spec.Ingress {
		return f.Dst(), f.Src()
	}
	return f.Src(), f.Dst()
}

// grants adds rules that accept what the entries list for one kind of peer.
func (b *builder) grants(rule nft.AddRule, f nft.Family, d spec.Direction, kind spec.PeerKind) {
	b.grantsAmong("", rule, f, d, kind)
}

// grantsAmong takes the prefix of the sets in which jobs are looked up as peers.
func (b *builder) grantsAmong(prefix string, rule nft.AddRule, f nft.Family, d spec.Direction, kind spec.PeerKind) {
	own, peer := ends(f, d)
	for i, bucket := range b.buckets[d][kind] {
		name := f.Set(fmt.Sprintf("%s%s_%s%d", prefix, d, [...]string{"any", "job", "cidr", "host"}[kind], i))
		var notContainer nft.Exprs
		if kind == spec.CIDRPeer {
			notContainer = nft.NotIn(f.Set(setContainers), peer)
		}
		rule(f.Packet(), nft.In(f.Set(bucket.subjects.set()), own), notContainer, nft.Jump(name))
		if b.HasChain(name) {
			continue
		}
		listed := b.Chain(name)
		for _, g := range bucket.grants {
			subject := nft.In(f.Set(g.subject.set()), own)
			switch kind {
			case spec.JobPeer:
				listed(f.Packet(), subject, nft.In(f.Set(prefix+g.peers.set()), peer), b.acceptPorts(g.ports))
			case spec.CIDRPeer:
				for _, r := range g.peer.Ranges {
					if nft.FamilyOf(r.From()) == f {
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
func (b *builder) acceptPorts(ports spec.Ports) nft.Exprs {
	one := func(r spec.PortRange) nft.Exprs {
		return slices.Concat(nft.Protocol().Is(byte(r.First.Protocol())), nft.DstPort().Between(nft.Big16(r.First.Number()), nft.Big16(r.Last.Number())), nft.Accept())
	}
	switch {
	case ports.All():
		return nft.Accept()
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
	return nft.Jump(name)
}

// deny counts, notes and drops a packet, unless it is one that no policy can forbid.
func (b *builder) deny(d spec.Direction) {
	rule := b.Chain(chainDeny + d.String())
	rule(nft.Jump(chainDiscovery))
	for _, f := range b.served() {
		own, _ := ends(f, d)
		rule(f.Packet(), nft.In(f.Set(setSelf), f.Src(), f.Dst()), nft.Accept())
		rule(f.Packet(), nft.In(f.Set(setDenied+d.String()), own))
		note := func(set string, fields ...nft.Field) nft.Exprs {
			return append(nft.Concatenate(fields...), &expr.Dynset{
				SrcRegKey: 1, SetName: f.Set(set), Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: nft.Count(),
			})
		}
		var portless nft.Exprs
		for _, p := range spec.PortProtocols() {
			rule(f.Packet(), nft.Protocol().Is(byte(p)), note(setFlows, f.Src(), f.Dst(), nft.Protocol(), nft.DstPort()))
			portless = append(portless, nft.Protocol().IsNot(byte(p))...)
		}
		rule(f.Packet(), portless, note(setPortlessFlows, f.Src(), f.Dst(), nft.Protocol()))
	}
	if b.Audit {
		rule(nft.Exprs{
			&expr.Limit{Type: expr.LimitTypePkts, Rate: 10, Unit: expr.LimitTimeSecond, Burst: 50},
			&expr.Log{Key: 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_LEVEL, Level: expr.LogLevelInfo, Data: []byte("nomad-bridge-cni audit " + d.String() + ": ")},
		})
	}
	rule(b.drop())
}
