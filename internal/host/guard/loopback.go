package guard

import (
	"math"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/internal/model"
)

// Loopback drops what arrives on a link from or for 127.0.0.0/8.
var Loopback = Kind{Purpose: 1, Name: "the tc guard of 127.0.0.0/8", Area: model.InLinks}

// translatedBit is the pass mark of a packet that is for 127.0.0.0/8 only because NAT has made it so, such
// as a reply to the host's client of a mapped port. With br_netfilter, that happens before a bridge's filter.
const translatedBit uint32 = 1 << 26

// loopbackProgram is for any link. On a bridge it must have the exceptions for translated packets.
func loopbackProgram(exceptions ...tc.Rule) tc.Program {
	rules := slices.Concat(
		[]tc.Rule{tc.Drop.If(tc.From(model.Loopback))},
		exceptions,
		[]tc.Rule{tc.Drop.If(tc.To(model.Loopback))},
		hiddenByTags(),
	)
	return tc.Compile(tc.Pass, rules...)
}

// hiddenByTags drops a frame with several VLAN tags, the first of which has the ID 0. The host would
// strip them all, and find a packet that the filter could not see.
func hiddenByTags() []tc.Rule {
	return []tc.Rule{tc.Drop.If(tc.EtherType(unix.ETH_P_8021Q), tc.VLAN(0)), tc.Drop.If(tc.EtherType(unix.ETH_P_8021AD), tc.VLAN(0))}
}

// translated spares the packets with the pass mark. TCP's replies need none, so they go on if only
// nftables is flushed, and mapped ports are legacy iptables'.
func translated() []tc.Rule {
	return []tc.Rule{tc.Pass.If(tc.Mark(translatedBit, translatedBit)), tc.Pass.If(acknowledgesIPv4())}
}

// acknowledgesIPv4 matches a whole TCP segment that has the ACK flag, and so can open no connection.
func acknowledgesIPv4() tc.Conditions {
	const (
		versionAndLength, withoutOptions = 0, 0x45
		fragment, fragmentBits           = 6, 0x3fff
		protocol, flags, ack             = 9, 20 + 13, 0x10
	)
	return slices.Concat(
		tc.EtherType(unix.ETH_P_IP),
		tc.Packet(versionAndLength, 1, math.MaxUint8, withoutOptions),
		tc.Packet(fragment, 2, fragmentBits, 0),
		tc.Packet(protocol, 1, math.MaxUint8, unix.IPPROTO_TCP),
		tc.Packet(flags, 1, ack, ack),
	)
}

// addLoopbackPassMarks names no link, so that it also serves a bridge whose network's record is lost.
func addLoopbackPassMarks(b *nft.Builder) {
	forLoopback := slices.Concat(nft.IPv4.Packet(), nft.IPv4.Dst().Is(127))
	fromBridge := nft.InKind().Is(nft.LinkName("bridge")...)
	byNAT := nft.Tracked(expr.CtKeySTATUS).HasAny(nft.Native(nft.StatusSNAT | nft.StatusDNAT))
	mark := b.Hooked("prerouting", nftables.ChainHookPrerouting, nft.LastOfAll)
	mark(forLoopback, fromBridge, byNAT, nft.SetMark(translatedBit, translatedBit))
	unmark := b.Hooked("input", nftables.ChainHookInput, nft.FirstOfAll)
	unmark(forLoopback, fromBridge, nft.SetMark(translatedBit, 0))
}
