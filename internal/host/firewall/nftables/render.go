package nftables

import (
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Render returns the kernel rules that together express r.
func Render(r firewall.Rule) (rules []nft.Rule) {
	packet := matchPacket(r)
	for i, connection := range matchConnection(r.Conn) {
		rules = append(rules, nft.Rule{Exprs: slices.Concat(packet, connection, action(r)), Comment: commentOf(r, i)})
	}
	return rules
}

// commentOf returns the comment of the i-th kernel rule of r. It starts with the subnet, which
// tells whether the rule is an orphan. Its checksum tells the rule from others of that purpose,
// so that orphans keep their place among them.
func commentOf(r firewall.Rule, i int) string {
	sum := crc32.ChecksumIEEE(fmt.Appendf(nil, "%d %s", i, r.Identity()))
	return fmt.Sprintf("%s (%08x)", r.Comment(), sum)
}

// matchPacket returns the conditions of r that do not concern the connection.
func matchPacket(r firewall.Rule) nft.Exprs {
	f := nft.FamilyOf(r.Subnet.Addr())
	exprs := slices.Concat(
		f.Packet(),
		matchPrefix(f.Src(), r.Src),
		matchPrefix(f.Dst(), r.Dst),
		matchLink(nft.InLink(), r.In),
		matchLink(nft.OutLink(), r.Out),
	)
	if r.Port != 0 {
		exprs = slices.Concat(exprs, nft.Protocol().Is(r.Protocol.Number()), nft.DstPort().Is(nft.Big16(r.Port)...))
	}
	if r.FromHost {
		source := nft.Route(expr.Fib{FlagSADDR: true, ResultADDRTYPE: true})
		exprs = append(exprs, source.Is(nft.Native(unix.RTN_LOCAL)...)...)
	}
	if r.Marked {
		exprs = append(exprs, nft.Mark().HasAny(nft.Native(r.Mark()))...)
	}
	return exprs
}

func matchPrefix(addr nft.Field, m firewall.Match[netip.Prefix]) nft.Exprs {
	if !m.Set() {
		return nil
	}
	if m.Not {
		return addr.Outside(m.Value)
	}
	return addr.Inside(m.Value)
}

func matchLink(link nft.Field, m firewall.Match[string]) nft.Exprs {
	if !m.Set() {
		return nil
	}
	if start, many := model.LinkPattern(m.Value).Prefix(); many {
		return link.Compare(!m.Not, []byte(start))
	}
	return link.Compare(!m.Not, nft.LinkName(m.Value))
}

// matchConnection returns alternatives, any one of which satisfies the condition.
func matchConnection(conn firewall.Conn) []nft.Exprs {
	state := func(bits uint32) nft.Exprs { return nft.Tracked(expr.CtKeySTATE).HasAny(nft.Native(bits)) }
	status := nft.Tracked(expr.CtKeySTATUS)
	mapped := nft.DestinationTranslated()
	switch conn {
	case firewall.Mapped:
		return []nft.Exprs{mapped}
	case firewall.MappedInbound:
		return []nft.Exprs{slices.Concat(mapped, nft.FromClient())}
	case firewall.MappedLoopback:
		askedForLoopback := matchPrefix(nft.Tracked(expr.CtKeyDST), firewall.Match[netip.Prefix]{Value: model.Loopback})
		return []nft.Exprs{slices.Concat(mapped, nft.FromClient(), askedForLoopback)}
	case firewall.Solicited:
		return []nft.Exprs{nft.Established(), mapped}
	case firewall.Unanswered:
		return []nft.Exprs{state(expr.CtStateBitNEW | expr.CtStateBitINVALID | expr.CtStateBitUNTRACKED)}
	case firewall.Invalid:
		return []nft.Exprs{state(expr.CtStateBitINVALID)}
	case firewall.Translated:
		return []nft.Exprs{status.HasAny(nft.Native(nft.StatusSNAT | nft.StatusDNAT))}
	case firewall.Settled:
		return []nft.Exprs{status.HasAny(nft.Native(nft.StatusAssured))}
	case firewall.SettledDirect:
		return []nft.Exprs{status.Masked(nft.Native(nft.StatusAssured | nft.StatusDNAT)).Is(nft.Native(nft.StatusAssured)...)}
	case firewall.AnyConn:
	}
	return []nft.Exprs{nil}
}

func action(r firewall.Rule) nft.Exprs {
	switch r.Action {
	case firewall.Drop:
		return nft.Drop()
	case firewall.Return:
		return nft.Return()
	case firewall.Masquerade:
		return nft.Exprs{&expr.Masq{}}
	case firewall.SetMark:
		return nft.SetMark(r.Mark(), r.Mark())
	case firewall.ClampMSS:
		return clampMSS()
	case firewall.Accept:
	}
	return nft.Accept()
}

// clampMSS lowers the segment size that a SYN announces to what its route can carry.
func clampMSS() nft.Exprs {
	const flagsOffset, syn, rst, optionMSS = 13, 0x02, 0x04, 2
	flags := nft.Payload(nftables.TypeTCPFlag, expr.PayloadBaseTransportHeader, flagsOffset)
	return slices.Concat(nft.Protocol().Is(unix.IPPROTO_TCP), flags.Masked([]byte{syn | rst}).Is(syn), nft.Exprs{
		&expr.Rt{Key: expr.RtTCPMSS, Register: 1},
		&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 2, Size: 2},
		&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: optionMSS, Offset: 2, Len: 2},
	})
}
