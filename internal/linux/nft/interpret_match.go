package nft

import (
	"strconv"

	"golang.org/x/sys/unix"
)

func (in *interpreter) compare(data Attrs) {
	register := data.Get(unix.NFTA_CMP_SREG)
	operand := data.data(unix.NFTA_CMP_DATA)
	switch op := data.Get(unix.NFTA_CMP_OP).Number(); op {
	case unix.NFT_CMP_EQ:
		in.equal(in.registers.value(register, len(operand)), operand)
	case unix.NFT_CMP_NEQ:
		in.unequal(in.registers.value(register, len(operand)), operand)
	default:
		in.order(op, register, operand)
	}
}

// equal adds a test for each byte, so it does not matter how the bytes were grouped into loads.
func (in *interpreter) equal(v value, operand string) {
	for i := range len(operand) {
		mask, xor := v.bitsAt(i)
		wanted := operand[i] ^ xor
		if mask != 0 || wanted != 0 {
			in.test(step{"==", v.source, v.offset + i, string([]byte{mask}), string([]byte{wanted})})
		}
	}
}

// unequal adds one test, without the bytes at the end that the mask hides.
func (in *interpreter) unequal(v value, operand string) {
	masks := make([]byte, len(operand))
	unwanted := make([]byte, len(operand))
	size := 0
	for i := range len(operand) {
		mask, xor := v.bitsAt(i)
		masks[i] = mask
		unwanted[i] = operand[i] ^ xor
		if mask != 0 || unwanted[i] != 0 {
			size = i + 1
		}
	}
	in.test(step{"!=", v.source, v.offset, string(masks[:size]), string(unwanted[:size])})
}

// order adds a test such as NFT_CMP_GTE.
func (in *interpreter) order(op uint64, register Attrs, operand string) {
	verb := "order " + strconv.FormatUint(op, 10)
	in.test(step{verb: verb, subject: in.registers.describe(register, len(operand)), operand: operand})
}

func (in *interpreter) between(data Attrs) {
	register := data.Get(unix.NFTA_RANGE_SREG)
	first := data.data(unix.NFTA_RANGE_FROM_DATA)
	last := data.data(unix.NFTA_RANGE_TO_DATA)
	if data.Get(unix.NFTA_RANGE_OP).Number() == unix.NFT_RANGE_NEQ {
		in.test(step{verb: "outside", subject: in.registers.describe(register, len(first)), operand: first + last})
		return
	}
	in.order(unix.NFT_CMP_GTE, register, first)
	in.order(unix.NFT_CMP_LTE, register, last)
}

// set returns the wanted set of a name. Any other has no size, and its name alone tells a rule from ours.
func (in *interpreter) set(name Attrs) *Set {
	if set := in.sets[name.Text()]; set != nil {
		return set
	}
	return &Set{Name: name.Text()}
}

func (in *interpreter) lookup(data Attrs) {
	set := in.set(data.Get(unix.NFTA_LOOKUP_SET))
	key := in.registers.describe(data.Get(unix.NFTA_LOOKUP_SREG), int(set.Key.Bytes))
	in.test(step{verb: "lookup " + numbers(data, unix.NFTA_LOOKUP_FLAGS), subject: key, operand: set.Name})
	if register := data.Get(unix.NFTA_LOOKUP_DREG); register != nil {
		in.load(register, int(set.Value.Bytes), "map", set.Name, key)
	}
}
