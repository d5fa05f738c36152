package tc

import (
	"encoding/binary"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// instruction is the kernel's bpf_insn, on a little-endian machine.
type instruction struct {
	code uint8
	// registers has the target in its low half, and the source in its high one.
	registers uint8
	offset    int16
	operand   uint32
}

// Register 0 stands in for the accumulator. Register 6 must point to the packet for a load from it.
const contextRegister = 6

// fieldOffsets says where the kernel's __sk_buff has what the conditions read.
var fieldOffsets = map[bpf.Extension]int16{bpf.ExtMark: 8, bpf.ExtProto: 16, bpf.ExtVLANTag: 24}

// extended translates a program from Compile into extended BPF, which is all that tcx runs. Each
// instruction becomes two, so that a jump's length is simply doubled.
func (p Program) extended() []instruction {
	const argumentRegister = 1
	raw := make([]bpf.RawInstruction, len(p)/instructionSize)
	_, _ = binary.Decode([]byte(p), binary.NativeEndian, raw) // It has just that size.
	code := []instruction{{code: unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_X, registers: argumentRegister<<4 | contextRegister}}
	for _, classic := range raw {
		pair := translate(classic)
		code = append(code, pair[:]...)
	}
	return code
}

func translate(classic bpf.RawInstruction) [2]instruction {
	nothing := instruction{code: unix.BPF_JMP | unix.BPF_JA}
	if load, isField := classic.Disassemble().(bpf.LoadExtension); isField {
		read := instruction{code: unix.BPF_LDX | unix.BPF_MEM | unix.BPF_W, registers: contextRegister << 4, offset: fieldOffsets[load.Num]}
		if load.Num == bpf.ExtProto {
			return [2]instruction{read, {code: unix.BPF_ALU | unix.BPF_END | unix.BPF_TO_BE, operand: 16}}
		}
		return [2]instruction{read, nothing}
	}
	switch classic.Op {
	case unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K:
		jump := instruction{code: unix.BPF_JMP32 | unix.BPF_JNE | unix.BPF_K, offset: 2 * int16(classic.Jf), operand: classic.K}
		return [2]instruction{nothing, jump}
	case unix.BPF_RET | unix.BPF_K:
		return [2]instruction{{code: unix.BPF_ALU | unix.BPF_MOV | unix.BPF_K, operand: classic.K}, {code: unix.BPF_JMP | unix.BPF_EXIT}}
	default: // A load from the packet and a mask are the same in both.
		return [2]instruction{{code: uint8(classic.Op), operand: classic.K}, nothing}
	}
}
