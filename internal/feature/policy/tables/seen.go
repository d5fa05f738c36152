package tables

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// The connections that pass are counted in chains of the type nat, although nothing is translated there.
// The kernel shows such a chain only the first packet of a connection, and shows it those at postrouting and
// input only after the host's firewall has accepted them. By then a packet has its real server's address,
// and still has its client's.

// The chains that the kernel calls.
const (
	chainCountPassing = "count_passing"
	chainCountToHost  = "count_to_host"
)

// countSeen adds those chains, and the sets that they fill.
func (b *builder) countSeen() {
	passing := b.countingChain(chainCountPassing, nftables.ChainHookPostrouting)
	toHost := b.countingChain(chainCountToHost, nftables.ChainHookInput)
	for _, f := range b.served() {
		inside := b.noteIn(f, seenInside)
		fromJob, toJob := f.Set("count_from_job"), f.Set("count_to_job")
		toHost(f.Packet(), nft.In(f.Set(setContainers), f.Src()), inside)
		passing(f.Packet(), nft.In(f.Set(setContainers), f.Src()), nft.GoTo(fromJob))
		passing(f.Packet(), nft.In(f.Set(setContainers), f.Dst()), nft.GoTo(toJob))

		rule := b.Chain(fromJob)
		rule(f.Packet(), nft.In(f.Set(setContainers), f.Dst()), inside)
		b.ifOnOtherNode(rule, f, f.Dst(), inside)
		rule(b.noteIn(f, seenToOutside, seenToMany))

		rule = b.Chain(toJob)
		b.ifOnOtherNode(rule, f, f.Src(), inside)
		rule(nft.Route(expr.Fib{FlagSADDR: true, ResultADDRTYPE: true}).Is(nft.Native(unix.RTN_LOCAL)...), inside)
		rule(b.noteIn(f, seenFromOutside, seenFromMany))

		for _, set := range seenSets() {
			b.addCounting(f, set)
		}
	}
}

// countingChain passes over a connection that a helper has expected, and one that the kernel has begun to
// track midway. The first packet of that may as well be its server's.
func (b *builder) countingChain(name string, hook *nftables.ChainHook) nft.AddRule {
	const flagsOffset, syn, ack = 13, 0x02, 0x10
	flags := nft.Payload(nftables.TypeTCPFlag, expr.PayloadBaseTransportHeader, flagsOffset)
	rule := b.Translating(name, hook, nft.FirstTranslation)
	rule(nft.Established(), nft.Accept())
	rule(nft.Protocol().Is(unix.IPPROTO_TCP), flags.Masked([]byte{syn | ack}).IsNot(syn), nft.Accept())
	return rule
}

// ifOnOtherNode gives a verdict if an address is another node's, or one of its containers'.
func (b *builder) ifOnOtherNode(rule nft.AddRule, f nft.Family, addr nft.Field, verdict nft.Exprs) {
	if !b.spansNodes() {
		return
	}
	for _, set := range []string{setIdentified, setOutsiders, setNodes} {
		rule(f.Packet(), nft.In(f.Set(set), addr), verdict)
	}
}

// noteIn adds a chain that counts a connection in the first of the sets that has room, and returns the way to it.
func (b *builder) noteIn(f nft.Family, sets ...countingSet) nft.Exprs {
	name := f.Set("note_" + sets[0].name)
	rule := b.Chain(name)
	var portless nft.Exprs
	for _, p := range spec.PortProtocols() {
		portless = append(portless, nft.Protocol().IsNot(byte(p))...)
	}
	rule(f.Packet(), portless, seenPortless.note(f), nft.Accept())
	rule(portless, nft.Accept())
	for _, set := range slices.Concat(sets, []countingSet{seenOverflow}) {
		rule(f.Packet(), set.note(f), nft.Accept())
	}
	return nft.GoTo(name)
}
