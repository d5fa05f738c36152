package balancer

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	backend "nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// The chains that others refer to.
const (
	chainBalance   = "balance"
	chainTranslate = "translate"
	chainRefuse    = "refuse"
	chainDirect    = "direct"
	chainSource    = "source"
)

type builder struct {
	nft.Builder
	Design
}

// Build implements nft.Design.
func (d Design) Build() (nft.Layout, error) {
	b := &builder{Design: d}
	b.Set(SetRevision, nftables.TypeMark)
	for _, m := range d.allMaps() {
		b.balance(m)
	}
	b.destinationNAT()
	b.refuse()
	b.direct()
	b.filter()
	b.source()
	b.sourceNAT()
	return b.Layout, nil
}

// to matches a packet for an address of a prefix, and from matches one from there.
func to(prefix netip.Prefix) nft.Exprs {
	f := nft.FamilyOf(prefix.Addr())
	return slices.Concat(f.Packet(), f.Dst().Inside(prefix))
}

func from(prefix netip.Prefix) nft.Exprs { return nft.FamilyOf(prefix.Addr()).Src().Inside(prefix) }

// meantFor matches a connection that was made to an address of a range, wherever it leads now.
func meantFor(r netip.Prefix) nft.Exprs {
	f := nft.FamilyOf(r.Addr())
	return slices.Concat(f.Packet(), f.OriginalDst().Inside(r))
}

// eachClients calls add with the match for each subnet whose containers may use a range. It tests the link too,
// since a machine on the LAN can route the range through this host and forge its source.
func (b *builder) eachClients(r netip.Prefix, add func(audience int, match nft.Exprs)) {
	veths, _ := model.PTPLinks.Prefix()
	for i, audience := range b.Audiences {
		for _, c := range audience.Clients {
			if c.Subnet.Addr().BitLen() != r.Addr().BitLen() {
				continue
			}
			link := nft.LinkName(c.Link)
			if c.Link == "" {
				link = []byte(veths)
			}
			add(i, slices.Concat(to(r), from(c.Subnet), nft.InLink().Is(link...)))
		}
	}
}

// destinationNAT comes before the chains of mapped ports, so that no rule for every address takes the connection.
func (b *builder) destinationNAT() {
	const priority = -120
	containers := b.Translating("prerouting", nftables.ChainHookPrerouting, priority)
	host := b.Translating("output", nftables.ChainHookOutput, priority)
	for _, r := range b.Ranges {
		f := nft.FamilyOf(r.Addr())
		b.eachClients(r, func(audience int, match nft.Exprs) {
			containers(match, nft.GoTo(maps{f, audience}.name(chainBalance)))
		})
		host(to(r), nft.Jump(maps{f, 0}.name(chainBalance)))
		host(to(r), nft.GoTo(chainRefuse))
	}
}

// refuse answers at once for a service that has no instance.
func (b *builder) refuse() {
	rule := b.Chain(chainRefuse)
	// A stray packet of a running connection is not translated, and a reset would end that connection.
	rule(nft.Tracked(expr.CtKeySTATE).HasAny(nft.Native(expr.CtStateBitINVALID)), nft.Drop())
	rule(nft.Protocol().Is(unix.IPPROTO_TCP), nft.Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	rule(nft.Exprs{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})
}

// direct keeps a service from opening a port that "ingress" closes. Any job can register any address, and the
// networks' own rules take every translated connection for one to a mapped port.
func (b *builder) direct() {
	rule := b.Chain(chainDirect)
	for _, f := range b.families() {
		b.Set(f.Set(setMapped), f.AddrType(), nftables.TypeInetProto, nftables.TypeInetService)
		rule(f.Packet(), nft.In(f.Set(setMapped), f.Dst(), nft.Protocol(), nft.DstPort()), nft.Return())
	}
	for _, limit := range firewall.DirectRules(model.Rules{Subnets: b.Subnets, Joined: b.Joined}) {
		for _, rendered := range backend.Render(limit) {
			rule(rendered.Exprs)
		}
	}
}

// filter is the only chain that a running connection's packets meet. Linux before 5.11 cannot refuse in prerouting.
func (b *builder) filter() {
	const beforeOtherChains = -155
	forward := b.Hooked("forward", nftables.ChainHookForward, beforeOtherChains)
	forward(nft.Established(), nft.Accept())
	for _, r := range b.Ranges {
		b.eachClients(r, func(_ int, match nft.Exprs) { forward(match, nft.GoTo(chainRefuse)) })
		forward(to(r), nft.Drop())
		forward(meantFor(r), clearSlot(), nft.GoTo(chainDirect))
	}
}

// source keeps the client's address for an instance that is a container of this host, provided that its replies pass
// the host. On a bridge, br_netfilter sees to that. A container that has reached itself is masqueraded. Any other
// connection is left to the networks' own rules for source NAT.
func (b *builder) source() {
	rule := b.Chain(chainSource)
	rule(isFromHost(), clearSlot(), nft.Return())
	for _, f := range b.families() {
		b.Set(f.Set(setSelf), f.AddrType(), f.AddrType())
		rule(f.Packet(), nft.In(f.Set(setSelf), f.Src(), f.Dst()), nft.Exprs{&expr.Masq{}})
	}
	routed := slices.DeleteFunc(slices.Clone(b.Subnets), func(s model.Subnet) bool { return !s.Routed })
	keep := func(s model.Subnet) nft.Exprs {
		f := nft.FamilyOf(s.Prefix.Addr())
		return f.TranslateSource(f.Src())
	}
	for _, s := range routed {
		if !s.Part {
			rule(to(s.Prefix), from(s.Prefix), keep(s))
		}
	}
	for _, s := range routed {
		if s.Indirect || s.SNAT == portmap.SNATAll {
			rule(to(s.Prefix), nft.Return())
		}
		for _, clients := range s.Bypass {
			rule(to(s.Prefix), from(clients), nft.Return())
		}
	}
	for _, s := range routed {
		if !s.Part {
			rule(to(s.Prefix), keep(s))
		}
	}
}

func isFromHost() nft.Exprs {
	return nft.Route(expr.Fib{FlagSADDR: true, ResultADDRTYPE: true}).Is(nft.Native(unix.RTN_LOCAL)...)
}

// sourceNAT has one chain before all others that translate a source, and one after them. Only the first translation counts.
func (b *builder) sourceNAT() {
	first := b.Translating("postrouting", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource-5)
	last := b.Translating("from_host", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource+20)
	for _, r := range b.Ranges {
		first(meantFor(r), nft.GoTo(chainSource))
		// The host has picked its source before the instance was known, and that may have no route back to it.
		last(meantFor(r), isFromHost(), nft.OutLink().IsNot(nft.LinkName("lo")...), nft.Exprs{&expr.Masq{}})
	}
}
