package trace

import (
	"bytes"
	"encoding/binary"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// registers are the kernel's, byte by byte, with a note of which bytes are known.
type registers struct {
	data  [64]byte
	known [64]bool
}

// span returns where a register's first size bytes are. The 16-byte registers
// and the 4-byte ones are two names for the same storage.
func (r *registers) span(register uint32, size int) (from, to int) {
	from = (int(register) - unix.NFT_REG_1) * unix.NFT_REG_SIZE
	if register >= unix.NFT_REG32_00 {
		from = (int(register) - unix.NFT_REG32_00) * unix.NFT_REG32_SIZE
	}
	from = min(max(from, 0), len(r.data))
	return from, min(from+size, len(r.data))
}

// store pads value to whole words. Nil stands for a value that is unknown.
func (r *registers) store(register uint32, value []byte) {
	size := (len(value) + 3) &^ 3
	if value == nil {
		size = unix.NFT_REG_SIZE
	}
	from, to := r.span(register, size)
	clear(r.data[from:to])
	copy(r.data[from:to], value)
	for i := from; i < to; i++ {
		r.known[i] = value != nil
	}
}

func (r *registers) load(register uint32, size int) []byte {
	from, to := r.span(register, size)
	if to-from < size || slices.Contains(r.known[from:to], false) {
		return nil
	}
	return bytes.Clone(r.data[from:to])
}

// evaluate returns a rule's verdict, which is continue if it cannot match. reached
// says that the packet is certain to get as far as the rule.
func (w *walk) evaluate(rule []expr.Any, chain string, reached bool) (verdict expr.Verdict, certain bool) {
	var r registers
	pass, certain := expr.Verdict{Kind: expr.VerdictContinue}, true
	remark := func(packet, conn Mark) {
		w.packet.remark(packet, conn, reached && certain, "chain "+chain+" of nftables table "+nameOf(w.table))
	}
	for _, e := range rule {
		matches, known := true, true
		switch e := e.(type) {
		case *expr.Meta:
			if !e.SourceRegister {
				r.store(e.Register, w.packet.meta(e.Key))
			} else if e.Key == expr.MetaKeyMARK {
				remark(markIn(r.load(e.Register, unix.NFT_REG32_SIZE)), w.packet.ConnMark)
			}
		case *expr.Ct:
			// The library does not decode the register that a statement reads. nft uses the first.
			if e.Register != 0 {
				r.store(e.Register, w.packet.connection(e.Key))
			} else if e.Key == expr.CtKeyMARK {
				remark(w.packet.Mark, markIn(r.load(unix.NFT_REG_1, unix.NFT_REG32_SIZE)))
			}
		case *originalPort:
			r.store(e.Register, w.packet.originalPort())
		case *expr.Payload:
			r.store(e.DestRegister, w.packet.header(e))
		case *expr.Bitwise:
			r.store(e.DestRegister, masked(r.load(e.SourceRegister, int(e.Len)), e))
		case *expr.Immediate:
			r.store(e.Register, e.Data)
		case *expr.Fib:
			r.store(e.Register, w.packet.route(e))
		case *expr.Cmp:
			value := r.load(e.Register, len(e.Data))
			matches, known = holds(e.Op, bytes.Compare(value, e.Data)), value != nil
		case *expr.Range:
			value := r.load(e.Register, len(e.FromData))
			matches, known = within(value, e.FromData, e.ToData) == (e.Op == expr.CmpOpEq), value != nil
		case *expr.Lookup:
			elements := w.elementsOf(e.SetName)
			var found *nftables.SetElement
			found, known = lookup(elements, &r, e.SourceRegister)
			matches = (found != nil) != e.Invert
			switch verdictMap := e.IsDestRegSet && e.DestRegister == unix.NFT_REG_VERDICT; {
			case verdictMap && found != nil:
				return verdictOf(found.Val), certain
			case verdictMap && !known:
				return expr.Verdict{Kind: expr.VerdictAccept}, false
			case e.IsDestRegSet:
				r.store(e.DestRegister, nil)
			}
		case *expr.Verdict:
			return *e, certain
		case *expr.Reject:
			return expr.Verdict{Kind: expr.VerdictDrop}, certain
		case *expr.NAT, *expr.Masq:
			return expr.Verdict{Kind: translated}, certain
		case *expr.Queue:
			return expr.Verdict{Kind: expr.VerdictAccept}, false
		case *expr.Counter, *expr.Log, *expr.Objref:
		default:
			r, known = registers{}, false // it may have loaded any of them
		}
		if known && !matches {
			return pass, true
		}
		certain = certain && known
	}
	return pass, true
}

func masked(value []byte, e *expr.Bitwise) []byte {
	if len(e.Mask) != len(value) || len(e.Xor) != len(value) {
		return nil // unknown, or a shift
	}
	for i := range value {
		value[i] = value[i]&e.Mask[i] ^ e.Xor[i]
	}
	return value
}

func holds(op expr.CmpOp, order int) bool {
	switch op {
	case expr.CmpOpEq:
		return order == 0
	case expr.CmpOpNeq:
		return order != 0
	case expr.CmpOpLt:
		return order < 0
	case expr.CmpOpLte:
		return order <= 0
	case expr.CmpOpGt:
		return order > 0
	default:
		return order >= 0
	}
}

func within(value, first, last []byte) bool {
	return bytes.Compare(first, value) <= 0 && bytes.Compare(value, last) <= 0
}

func lookup(elements []nftables.SetElement, r *registers, register uint32) (found *nftables.SetElement, known bool) {
	if len(elements) == 0 {
		return nil, true
	}
	key := r.load(register, len(elements[0].Key))
	// Ranges over several fields would need each field's length.
	if key == nil || slices.ContainsFunc(elements, func(e nftables.SetElement) bool { return e.KeyEnd != nil }) {
		return nil, false
	}
	intervals := slices.ContainsFunc(elements, func(e nftables.SetElement) bool { return e.IntervalEnd })
	for i, e := range elements {
		order := bytes.Compare(e.Key, key)
		nearer := found == nil || bytes.Compare(found.Key, e.Key) < 0 || (bytes.Equal(found.Key, e.Key) && found.IntervalEnd)
		if (order == 0 || (intervals && order < 0)) && nearer {
			found = &elements[i]
		}
	}
	if found != nil && found.IntervalEnd {
		return nil, true
	}
	return found, true
}

// verdictOf decodes the value of a verdict map's element, which the library leaves raw.
func verdictOf(value []byte) expr.Verdict {
	verdict := expr.Verdict{Kind: expr.VerdictContinue}
	attrs, _ := netlink.UnmarshalAttributes(value)
	for _, attr := range attrs {
		if attr.Type == unix.NFTA_VERDICT_CHAIN {
			verdict.Chain = unix.ByteSliceToString(attr.Data)
		} else if attr.Type == unix.NFTA_VERDICT_CODE && len(attr.Data) == 4 {
			verdict.Kind = expr.VerdictKind(int32(binary.BigEndian.Uint32(attr.Data)))
		}
	}
	return verdict
}

func (p Packet) meta(key expr.MetaKey) []byte {
	link, family, ether := p.In, byte(unix.NFPROTO_IPV4), uint16(unix.ETH_P_IP)
	if key == expr.MetaKeyOIF || key == expr.MetaKeyOIFNAME {
		link = p.Out
	}
	if p.IPv6 {
		family, ether = unix.NFPROTO_IPV6, unix.ETH_P_IPV6
	}
	switch {
	case p.FromHost && key == expr.MetaKeyIIFNAME:
		return make([]byte, unix.IFNAMSIZ)
	case p.FromHost && key == expr.MetaKeyIIF:
		return make([]byte, unix.NFT_REG32_SIZE)
	}
	switch key {
	case expr.MetaKeyNFPROTO:
		return []byte{family}
	case expr.MetaKeyPROTOCOL:
		return binary.BigEndian.AppendUint16(nil, ether)
	case expr.MetaKeyL4PROTO:
		number, _ := p.protocol()
		return []byte{number}
	case expr.MetaKeyMARK:
		return p.Mark.bytes()
	case expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME:
		if link != "" {
			return append([]byte(link), make([]byte, unix.IFNAMSIZ-len(link))...)
		}
	case expr.MetaKeyIIF, expr.MetaKeyOIF:
		if device, err := net.InterfaceByName(link); err == nil {
			return binary.NativeEndian.AppendUint32(nil, uint32(device.Index))
		}
	default:
	}
	return nil
}

// route knows only whether the source or the destination is the host.
func (p Packet) route(e *expr.Fib) []byte {
	local := (p.ToHost && e.FlagDADDR) || (p.FromHost && e.FlagSADDR)
	if local && e.ResultADDRTYPE && !e.FlagIIF && !e.FlagOIF {
		return binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)
	}
	return nil
}

func (p Packet) originalPort() []byte {
	if p.hostPort == 0 {
		return nil
	}
	return binary.BigEndian.AppendUint16(nil, p.hostPort)
}

func (p Packet) connection(key expr.CtKey) []byte {
	switch {
	case key == expr.CtKeyMARK:
		return p.ConnMark.bytes()
	case key == expr.CtKeyDIRECTION && p.reply:
		return []byte{1}
	case key == expr.CtKeyDIRECTION:
		return []byte{0}
	case key == expr.CtKeySTATE && p.reply:
		return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitESTABLISHED)
	case key == expr.CtKeySTATE && p.Untracked:
		return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitUNTRACKED)
	case key == expr.CtKeySTATE:
		return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitNEW)
	case key == expr.CtKeySTATUS && p.Mapped:
		return binary.NativeEndian.AppendUint32(nil, nft.StatusDNAT)
	case key == expr.CtKeySTATUS:
		return make([]byte, 4)
	}
	return nil
}

// header returns the bytes that e loads, if they lie within one known field.
func (p Packet) header(e *expr.Payload) []byte {
	number, _ := p.protocol()
	protocol := []byte{number}
	var fields map[uint32][]byte
	switch {
	case e.Base == expr.PayloadBaseTransportHeader && p.Protocol == "":
		fields = map[uint32][]byte{0: {p.echoType()}}
	case e.Base == expr.PayloadBaseTransportHeader && p.Port != 0:
		fields = map[uint32][]byte{2: binary.BigEndian.AppendUint16(nil, p.Port)}
	case e.Base == expr.PayloadBaseNetworkHeader && p.IPv6:
		fields = map[uint32][]byte{6: protocol, 8: p.Src.AsSlice(), 24: p.Dst.AsSlice()}
	case e.Base == expr.PayloadBaseNetworkHeader:
		fields = map[uint32][]byte{9: protocol, 12: p.Src.AsSlice(), 16: p.Dst.AsSlice()}
	}
	if field := fields[e.Offset]; int(e.Len) <= len(field) {
		return field[:e.Len]
	}
	return nil
}
