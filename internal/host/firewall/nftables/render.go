package nftables

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// StatusDNAT is the bit of a tracked connection whose destination is translated.
const StatusDNAT = 1 << 5 // IPS_DST_NAT

// layout says where a family's header keeps its addresses.
type layout struct {
	nfproto           byte
	src, dst, addrLen uint32
}

var layouts = map[model.Family]layout{
	model.IPv4: {unix.NFPROTO_IPV4, 12, 16, 4},
	model.IPv6: {unix.NFPROTO_IPV6, 8, 24, 16},
}

// render returns the kernel rules that together express r.
func render(r firewall.Rule) [][]expr.Any {
	l := layouts[model.FamilyOf(r.Subnet.Addr())]
	exprs := slices.Concat(l.isFamily(),
		l.matchPrefix(l.src, r.Src), l.matchPrefix(l.dst, r.Dst),
		matchLink(expr.MetaKeyIIFNAME, r.In), matchLink(expr.MetaKeyOIFNAME, r.Out))
	if r.Port != 0 {
		const portOffset = 2
		exprs = append(exprs,
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, compare([]byte{r.Protocol.Number()}, false),
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: portOffset, Len: 2},
			compare(binary.BigEndian.AppendUint16(nil, r.Port), false))
	}
	if r.FromHost {
		exprs = append(exprs, isLocal(expr.Fib{FlagSADDR: true})...)
	}
	if r.Marked {
		exprs = append(exprs, anyBit(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, r.Mark())...)
	}
	var rules [][]expr.Any
	for _, conn := range matchConn(r.Conn) {
		rules = append(rules, slices.Concat(exprs, conn, action(r)))
	}
	return rules
}

func compare(data []byte, not bool) expr.Any {
	op := expr.CmpOpEq
	if not {
		op = expr.CmpOpNeq
	}
	return &expr.Cmp{Op: op, Register: 1, Data: data}
}

func mask(bits []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits))}
}

func native(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }

// anyBit tests whether the loaded value has any of the bits.
func anyBit(load expr.Any, bits uint32) []expr.Any {
	return []expr.Any{load, mask(native(bits)), compare(native(0), true)}
}

func (l layout) isFamily() []expr.Any {
	return []expr.Any{&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, compare([]byte{l.nfproto}, false)}
}

func (l layout) matchPrefix(offset uint32, m firewall.Match[netip.Prefix]) []expr.Any {
	if !m.Set() {
		return nil
	}
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: l.addrLen},
		mask(net.CIDRMask(m.Value.Bits(), m.Value.Addr().BitLen())),
		compare(m.Value.Addr().AsSlice(), m.Not),
	}
}

func matchLink(key expr.MetaKey, m firewall.Match[string]) []expr.Any {
	if !m.Set() {
		return nil
	}
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, m.Value)
	if start, many := model.LinkPattern(m.Value).Prefix(); many {
		name = []byte(start)
	}
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, compare(name, m.Not)}
}

func isLocal(fib expr.Fib) []expr.Any {
	fib.Register, fib.ResultADDRTYPE = 1, true
	return []expr.Any{&fib, compare(native(unix.RTN_LOCAL), false)}
}

// matchConn returns alternatives, any one of which satisfies the condition.
func matchConn(conn firewall.Conn) [][]expr.Any {
	state := func(bits uint32) []expr.Any {
		return anyBit(&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, bits)
	}
	mapped := anyBit(&expr.Ct{Key: expr.CtKeySTATUS, Register: 1}, StatusDNAT)
	switch conn {
	case firewall.Mapped:
		return [][]expr.Any{mapped}
	case firewall.MappedInbound:
		return [][]expr.Any{append(mapped, &expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}, compare([]byte{0}, false))}
	case firewall.MappedLoopback:
		asked := model.Loopback.Addr().AsSlice()
		return [][]expr.Any{append(matchConn(firewall.MappedInbound)[0],
			&expr.Ct{Key: expr.CtKeyDST, Register: 1}, mask(net.CIDRMask(model.Loopback.Bits(), 8*len(asked))), compare(asked, false))}
	case firewall.Solicited:
		return [][]expr.Any{state(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED), mapped}
	case firewall.Unanswered:
		return [][]expr.Any{state(expr.CtStateBitNEW | expr.CtStateBitINVALID | expr.CtStateBitUNTRACKED)}
	case firewall.Invalid:
		return [][]expr.Any{state(expr.CtStateBitINVALID)}
	case firewall.AnyConn:
	}
	return [][]expr.Any{nil}
}

func action(r firewall.Rule) []expr.Any {
	switch r.Action {
	case firewall.Drop:
		return []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
	case firewall.Return:
		return []expr.Any{&expr.Verdict{Kind: expr.VerdictReturn}}
	case firewall.Masquerade:
		return []expr.Any{&expr.Masq{}}
	case firewall.SetMark:
		return []expr.Any{
			&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: native(^r.Mark()), Xor: native(r.Mark())},
			&expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true},
		}
	case firewall.ClampMSS:
		const flagsOffset, syn, rst, optionMSS = 13, 0x02, 0x04, 2
		return []expr.Any{
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, compare([]byte{unix.IPPROTO_TCP}, false),
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: flagsOffset, Len: 1},
			mask([]byte{syn | rst}), compare([]byte{syn}, false),
			&expr.Rt{Key: expr.RtTCPMSS, Register: 1},
			&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 2, Size: 2},
			&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: optionMSS, Offset: 2, Len: 2},
		}
	case firewall.Accept:
	}
	return []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
}
