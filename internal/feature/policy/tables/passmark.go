package tables

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/nft"
)

// The guard outside netfilter drops every packet that lacks a pass mark, and these rules give it. It is
// in the packet's mark, which crossing a veth clears, so no container can supply one.
//
// On a bridge a pass mark must prove that both tables are at work. So the table that a packet meets first
// leaves a token in the packet's priority, and the other turns that into the mark. There are three ways:
//
//	way             the token is left by       the mark is set by         mark            the guard is on
//	intoHost        inet mark_prerouting       bridge mark_input          FromContainer   the bridge's ingress
//	outOfHost       inet mark_postrouting      bridge mark_postrouting    ToContainer     the veth's egress
//	acrossBridge    bridge mark_postrouting    inet mark_postrouting      ToContainer     the veth's egress
//
// A container's packet for the internet, for example, is judged in mark_prerouting, gets the token
// of intoHost there and then FromContainer, and passes the bridge's filter. The chain "unmark" clears that bit
// before routing. The reply takes the way outOfHost. Each of these rules also needs its table's gate to be
// open: see gate.go.
//
// A pass mark never comes in an earlier chain than the verdict, and its chain stops first. So a packet that
// is between two hooks when the tables go has either been judged, or gets no mark.
const (
	// ToContainer is the mark of a packet that may leave on a veth. It is set after all other rules,
	// so that none can see it or overwrite it.
	ToContainer uint32 = 0x6c626371
	// ToContainerBits are those that it takes: all but that of another guard.
	ToContainerBits = ^guard.AdmittedBit
	// FromContainer is the bit of the mark by which a container's packet may enter the host.
	FromContainer uint32 = 1 << 27
	// ForwardedBits are those of which any lets a packet from a ptp veth be forwarded. See ptpPassMarks.
	ForwardedBits = ^guard.DetourBits
)

const chainUnmark = "unmark"

// way is one of the three orders in which a packet on a bridge meets both tables.
type way uint32

const (
	// intoHost is from a veth to the host's IP layer: inet prerouting, and then bridge input.
	intoHost way = iota
	// outOfHost is from there to a veth: inet postrouting, and then bridge postrouting.
	outOfHost
	// acrossBridge is from veth to veth: bridge postrouting, and then inet postrouting.
	acrossBridge
)

// token differs between realms, so that one realm's table cannot stand in for another's.
func (b *builder) token(w way) []byte {
	sum := sha256.Sum256([]byte(b.realm.File))
	return nft.Native(binary.BigEndian.Uint32(sum[:])<<2 | 1<<31 | uint32(w))
}

func (b *builder) leaveToken(w way) nft.Exprs {
	return setPriority(nft.Constant(nftables.TypeClassID, b.token(w)))
}

func (b *builder) hasToken(w way) nft.Exprs { return priority().Is(b.token(w)...) }

func markToContainer() nft.Exprs { return nft.SetMark(ToContainerBits, ToContainer) }

// bridgePassMarks adds the bridge table's share. ARP never meets the inet table.
func (b *builder) bridgePassMarks() {
	if b.Audit {
		return
	}
	b.gateSet()
	arp := nft.EtherType(unix.ETH_P_ARP)
	markFromContainer := nft.SetMark(FromContainer, FromContainer)

	input := b.StoppingFirst("mark_input", nftables.ChainHookInput, nft.LastOfAll)
	input(b.hasToken(intoHost), gateIsOpen(), clearPriority(), markFromContainer, nft.Accept())
	input(arp, nft.In(setVeths, nft.InLink()), gateIsOpen(), markFromContainer)

	output := b.StoppingFirst("mark_postrouting", nftables.ChainHookPostrouting, nft.LastOfAll)
	toVeth := nft.In(setVeths, nft.OutLink())
	output(b.hasToken(outOfHost), gateIsOpen(), clearPriority(), markToContainer(), nft.Accept())
	output(arp, toVeth, gateIsOpen(), markToContainer(), nft.Accept())
	output(toVeth, gateIsOpen(), b.leaveToken(acrossBridge))
}

// inetPassMarks adds the inet table's share. It must be called once the rules that judge are complete.
func (b *builder) inetPassMarks() {
	if b.Audit {
		return
	}
	b.gateSet()
	in := b.StoppingFirst("mark_prerouting", nftables.ChainHookPrerouting, nft.LastOfAll)
	out := b.StoppingFirst("mark_postrouting", nftables.ChainHookPostrouting, nft.LastOfAll)
	if len(b.realm.Bridges) > 0 {
		out(b.hasToken(acrossBridge), gateIsOpen(), clearPriority(), markToContainer(), nft.Accept())
	}
	for _, bridge := range b.realm.Bridges {
		name := nft.LinkName(bridge)
		in(nft.InLink().Is(name...), gateIsOpen(), b.leaveToken(intoHost))
		out(nft.OutLink().Is(name...), gateIsOpen(), b.leaveToken(outOfHost), nft.Accept())
		// The guard has seen the pass mark by now, and routing must not. See Rehook.
		unmark := b.Hooked(chainUnmark, nftables.ChainHookPrerouting, nft.FirstOfAll)
		unmark(nft.InLink().Is(name...), nft.SetMark(FromContainer, 0))
	}
	if len(b.realm.PTP) > 0 {
		out(isOurVeth(nft.OutLink()), gateIsOpen(), markToContainer(), nft.Accept())
		b.ptpPassMarks(in)
	}
	// These share the two chains, because each further hook would cost every packet.
	b.refuseUntoldSource(out)
	if len(b.domainGrants) > 0 { // Their rules use the priority, and would overwrite the token.
		in = b.Hooked("early", nftables.ChainHookPrerouting, nft.LastOfAll-1)
	}
	b.judgeEarly(in)
}

// ptpPassMarks adds the pass marks for packets from ptp veths. A filter on those would come before
// netfilter, so the guard there is xfrm's, which goes by the source address.
//
// Forwarded packets meet it after routing, and so are routed with their pass mark. Added to another
// program's mark, that could change their route. So they get it only if they have no mark, and
// xfrm takes any mark for a pass mark.
func (b *builder) ptpPassMarks(prerouting nft.AddRule) {
	var sources []nft.Exprs
	for _, subnet := range b.realm.PTP {
		f := nft.FamilyOf(subnet.Addr())
		sources = append(sources, slices.Concat(f.Packet(), f.Src().Inside(subnet)))
	}
	sources = append(sources, isOurVeth(nft.InLink())) // That takes a lookup, so it comes last.

	mark := nft.Mark().Masked(nft.Native(ForwardedBits))
	unmarked := mark.Is(nft.Native(0)...)
	marked := mark.Is(nft.Native(FromContainer)...)
	b.Hooked("unmark_forward", nftables.ChainHookForward, nft.FirstOfAll)(marked, nft.SetMark(FromContainer, 0))
	b.Hooked("unmark_input", nftables.ChainHookInput, nft.FirstOfAll)(marked, nft.SetMark(FromContainer, 0))
	input := b.StoppingFirst("mark_input", nftables.ChainHookInput, nft.LastOfAll)
	for _, source := range sources {
		prerouting(unmarked, source, gateIsOpen(), nft.SetMark(FromContainer, FromContainer))
		input(source, gateIsOpen(), nft.SetMark(FromContainer, FromContainer), nft.Accept())
	}
}

// judgeEarly has a container's new connection judged with its pass mark, which comes before routing.
// It runs copies of the chains that will judge it afterwards, so those must not test the link on
// which a packet leaves. A packet for a container needs none of this, since it gets another pass mark.
func (b *builder) judgeEarly(early nft.AddRule) {
	const forHost, forOthers, byTarget = "early_input", "early_forward", "early_sort"
	b.copyChain("input", forHost)
	b.copyChain("forward_out", forOthers)

	sort := b.Chain(byTarget)
	for _, f := range b.served() {
		sort(f.Packet(), nft.In(f.Set(setContainers), f.Dst()), nft.Accept())
	}
	// The copies lack the rule for ended connections. TCP goes on to that rule, which answers with a reset.
	sort(isEnded(), nft.Protocol().Is(unix.IPPROTO_TCP), nft.Accept())
	sort(isEnded(), nft.Drop())
	target := nft.Route(expr.Fib{FlagDADDR: true, ResultADDRTYPE: true})
	sort(target.Is(nft.Native(unix.RTN_UNICAST)...), nft.GoTo(forOthers)) // Each of these rules looks the route up anew.
	for _, kind := range []uint32{unix.RTN_LOCAL, unix.RTN_BROADCAST, unix.RTN_ANYCAST, unix.RTN_MULTICAST} {
		sort(target.Is(nft.Native(kind)...), nft.GoTo(forHost))
	}
	sort(nft.GoTo(forOthers))

	early(nft.Established(), nft.Tracked(expr.CtKeyMARK).IsNot(nft.Native(EndedMark)...), nft.Accept())
	for _, bridge := range b.realm.Bridges {
		early(nft.InLink().Is(nft.LinkName(bridge)...), nft.GoTo(byTarget))
	}
	if len(b.realm.PTP) > 0 {
		early(isOurVeth(nft.InLink()), nft.GoTo(byTarget))
	}
}

// copyChain leaves out the way to chainEnded. That chain rejects, and Linux before 5.11 refuses a table
// in which prerouting can reach such a rule.
func (b *builder) copyChain(from, to string) {
	leadsToEnded := func(e expr.Any) bool {
		verdict, isVerdict := e.(*expr.Verdict)
		return isVerdict && verdict.Chain == chainEnded
	}
	at := slices.IndexFunc(b.Layout.Chains, func(c nft.Chain) bool { return c.Name == from })
	rule := b.Chain(to)
	for _, r := range b.Layout.Chains[at].Rules {
		if !slices.ContainsFunc(r.Exprs, leadsToEnded) {
			rule(r.Exprs)
		}
	}
}
