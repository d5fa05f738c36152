package trace

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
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

// load returns nil unless all of the bytes are known.
func (r *registers) load(register uint32, size int) []byte {
	from, to := r.span(register, size)
	if to-from < size || slices.Contains(r.known[from:to], false) {
		return nil
	}
	return bytes.Clone(r.data[from:to])
}

// evaluation is one packet's way through one rule.
type evaluation struct {
	*walk
	registers registers
	// chain holds the rule, and reached says that the packet is certain to get as far as the rule.
	chain   string
	reached bool
	// certain is false once an expression has been passed that may or may not match.
	certain bool
}

// evaluate returns a rule's verdict, which is continue if it cannot match. reached
// says that the packet is certain to get as far as the rule.
func (w *walk) evaluate(rule []expr.Any, chain string, reached bool) (verdict expr.Verdict, certain bool) {
	v := &evaluation{walk: w, chain: chain, reached: reached, certain: true}
	for _, e := range rule {
		var matches, known bool
		switch e := e.(type) {
		case *expr.Verdict:
			return *e, v.certain
		case *expr.Reject:
			return expr.Verdict{Kind: expr.VerdictDrop}, v.certain
		case *expr.NAT, *expr.Masq:
			return expr.Verdict{Kind: translated}, v.certain
		case *expr.Queue:
			return expr.Verdict{Kind: expr.VerdictAccept}, false
		case *expr.Lookup:
			var found *nftables.SetElement
			found, known = lookup(w.elementsOf(e.SetName), &v.registers, e.SourceRegister)
			matches = (found != nil) != e.Invert
			verdictMap := e.IsDestRegSet && e.DestRegister == unix.NFT_REG_VERDICT
			switch {
			case verdictMap && found != nil:
				return verdictOf(found.Val), v.certain
			case verdictMap && !known:
				return expr.Verdict{Kind: expr.VerdictAccept}, false
			case e.IsDestRegSet:
				v.registers.store(e.DestRegister, nil)
			}
		default:
			matches, known = v.run(e)
		}
		if known && !matches {
			return expr.Verdict{Kind: expr.VerdictContinue}, true
		}
		v.certain = v.certain && known
	}
	return expr.Verdict{Kind: expr.VerdictContinue}, true
}

// run carries out an expression that cannot give a verdict, and reports whether the rule goes on.
func (v *evaluation) run(e expr.Any) (matches, known bool) {
	r, p := &v.registers, v.packet
	switch e := e.(type) {
	case *expr.Cmp:
		value := r.load(e.Register, len(e.Data))
		return holds(e.Op, bytes.Compare(value, e.Data)), value != nil
	case *expr.Range:
		value := r.load(e.Register, len(e.FromData))
		return within(value, e.FromData, e.ToData) == (e.Op == expr.CmpOpEq), value != nil
	case *expr.Meta:
		if !e.SourceRegister {
			r.store(e.Register, p.meta(e.Key))
		} else if e.Key == expr.MetaKeyMARK {
			v.remark(markIn(r.load(e.Register, unix.NFT_REG32_SIZE)), p.ConnMark)
		}
	case *expr.Ct:
		// The library does not decode the register that a statement reads. nft uses the first.
		if e.Register != 0 {
			r.store(e.Register, p.connection(e.Key))
		} else if e.Key == expr.CtKeyMARK {
			v.remark(p.Mark, markIn(r.load(unix.NFT_REG_1, unix.NFT_REG32_SIZE)))
		}
	case *originalPort:
		r.store(e.Register, p.originalPort())
	case *expr.Payload:
		r.store(e.DestRegister, p.header(e))
	case *expr.Bitwise:
		r.store(e.DestRegister, masked(r.load(e.SourceRegister, int(e.Len)), e))
	case *expr.Immediate:
		r.store(e.Register, e.Data)
	case *expr.Fib:
		r.store(e.Register, p.route(e))
	case *expr.Counter, *expr.Log, *expr.Objref:
	default:
		// An expression that is not understood may have written to any register.
		*r = registers{}
		return false, false
	}
	return true, true
}

func (v *evaluation) remark(packet, conn Mark) {
	v.packet.remark(packet, conn, v.reached && v.certain, "chain "+v.chain+" of nftables table "+nameOf(v.table))
}

func masked(value []byte, e *expr.Bitwise) []byte {
	if len(e.Mask) != len(value) || len(e.Xor) != len(value) {
		return nil // The value is unknown, or the expression is a shift.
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

// lookup finds the element for the key in a register. In a set of intervals that is the nearest
// element at or below the key, unless it marks the end of an interval.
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
		covers := order == 0 || (intervals && order < 0)
		if covers && nearer {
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
