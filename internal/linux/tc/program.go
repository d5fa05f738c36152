package tc

import (
	"encoding/binary"
	"math"
	"net/netip"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Program is a filter's instructions, as the kernel encodes them. An empty one stands for no filter.
type Program string

// Verdict is what becomes of a frame.
type Verdict uint32

const (
	// Pass leaves the frame to the link's other filters.
	Pass Verdict = math.MaxUint32 // TC_ACT_UNSPEC
	// Drop discards it.
	Drop Verdict = 2 // TC_ACT_SHOT
)

// Rule gives a verdict to the frames that meet all of its conditions.
type Rule struct {
	verdict    Verdict
	conditions Conditions
}

// If returns the rule that gives this verdict.
func (v Verdict) If(conditions ...Conditions) Rule { return Rule{v, slices.Concat(conditions...)} }

// Compile returns the program in which the first rule that matches decides, or else otherwise does.
func Compile(otherwise Verdict, rules ...Rule) Program {
	var code []bpf.Instruction
	for _, rule := range rules {
		code = append(code, rule.instructions()...)
	}
	code = append(code, bpf.RetConstant{Val: uint32(otherwise)})
	raw, _ := bpf.Assemble(code) // This file makes only valid instructions.
	encoded, _ := binary.Append(nil, binary.NativeEndian, raw)
	return Program(encoded)
}

// instructionSize is that of the kernel's sock_filter.
const instructionSize = 8

// instructions is built from its end, since a condition that fails skips all that follows it.
func (r Rule) instructions() []bpf.Instruction {
	code := []bpf.Instruction{bpf.RetConstant{Val: uint32(r.verdict)}}
	for _, c := range slices.Backward(r.conditions) {
		test := []bpf.Instruction{c.load}
		if c.mask != math.MaxUint32 {
			test = append(test, bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: c.mask})
		}
		test = append(test, bpf.JumpIf{Cond: bpf.JumpEqual, Val: c.value, SkipFalse: uint8(len(code))})
		code = append(test, code...)
	}
	return code
}

// Conditions must all hold.
type Conditions []condition

type condition struct {
	load        bpf.Instruction
	mask, value uint32
}

// Mark matches if these bits of the packet's mark have the values that they have in value.
func Mark(bits, value uint32) Conditions {
	return Conditions{{bpf.LoadExtension{Num: bpf.ExtMark}, bits, value}}
}

// EtherType matches the type that follows the frame's first VLAN tag, if it has one.
func EtherType(kind uint16) Conditions {
	return Conditions{{bpf.LoadExtension{Num: bpf.ExtProto}, math.MaxUint32, uint32(kind)}}
}

// VLAN matches the ID in a frame's first tag. Use it only for frames that are known to have one.
func VLAN(id uint16) Conditions {
	const idBits = 0xfff
	return Conditions{{bpf.LoadExtension{Num: bpf.ExtVLANTag}, idBits, uint32(id)}}
}

// Frame matches some bits of the 1, 2 or 4 bytes at an offset from the frame's start.
//
// If a frame ends before them, the kernel stops the program and accepts the frame. That skips the rest of
// the program, and the link's later filters too. So use it only where so short a frame can do no harm.
func Frame(offset uint32, size int, bits, value uint32) Conditions {
	return Conditions{{bpf.LoadAbsolute{Off: offset, Size: size}, bits, value}}
}

// Packet is Frame with an offset from the start of the IP header.
func Packet(offset uint32, size int, bits, value uint32) Conditions {
	const ethernetHeader = 14
	return Frame(ethernetHeader+offset, size, bits, value)
}

// From matches an IP packet whose source is in the prefix.
func From(p netip.Prefix) Conditions { return inside(p, 12, 8) }

// To matches an IP packet whose destination is in the prefix.
func To(p netip.Prefix) Conditions { return inside(p, 16, 24) }

// inside matches the address at one of two offsets, as the prefix's IP version says.
func inside(p netip.Prefix, inIPv4, inIPv6 uint32) Conditions {
	conditions := EtherType(unix.ETH_P_IP)
	offset := inIPv4
	if p.Addr().Is6() {
		conditions = EtherType(unix.ETH_P_IPV6)
		offset = inIPv6
	}
	addr := p.Masked().Addr().AsSlice()
	for at := 0; 8*at < p.Bits(); at += 4 {
		hostBits := max(0, 32-(p.Bits()-8*at))
		word := Packet(offset+uint32(at), 4, math.MaxUint32<<hostBits, binary.BigEndian.Uint32(addr[at:]))
		conditions = append(conditions, word...)
	}
	return conditions
}
