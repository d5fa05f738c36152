package nft

import (
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// value says where the bytes in a register have come from.
type value struct {
	// source is a header, from offset on, or else something such as a link's name.
	source       string
	offset, size int
	// mask and xor have been applied to the source, in this order, unless they are empty.
	mask, xor string
}

// String is equal for two values only if they are the same for every packet.
func (v *value) String() string {
	text := v.source + "[" + strconv.Itoa(v.offset) + "+" + strconv.Itoa(v.size) + "]"
	if v.mask != "" {
		text += "&" + strconv.Quote(v.mask) + "^" + strconv.Quote(v.xor)
	}
	return text
}

// bitsAt returns the mask and the xor of one byte.
func (v *value) bitsAt(i int) (mask, xor byte) {
	if i >= len(v.mask) || i >= len(v.xor) {
		return 0xff, 0
	}
	return v.mask[i], v.xor[i]
}

const wordLen = 4

// registers follows what a rule's expressions load, so that its meaning need not name a register.
type registers [16]struct {
	value *value
	// index says which word of the value this is.
	index int
}

// wordOf returns the first word of a register. The kernel numbers the same memory twice:
// as four registers of 16 bytes, and as 16 of four.
func wordOf(register Attrs) int {
	number := int(register.Number())
	if number >= unix.NFT_REG32_00 {
		return number - unix.NFT_REG32_00
	}
	return (number - unix.NFT_REG_1) * unix.NFT_REG_SIZE / wordLen
}

func (r *registers) has(word int) bool { return word >= 0 && word < len(r) }

func (r *registers) store(register Attrs, v value) {
	first := wordOf(register)
	for i := 0; i*wordLen < v.size && r.has(first+i); i++ {
		r[first+i].value = &v
		r[first+i].index = i
	}
}

// value returns the first size bytes from a register on.
func (r *registers) value(register Attrs, size int) value {
	word := wordOf(register)
	if r.has(word) {
		held := r[word]
		if held.value != nil && held.index == 0 && size <= held.value.size {
			return *held.value
		}
	}
	return value{source: r.describe(register, size), size: size}
}

// describe words the first size bytes from a register on, which may span several values.
func (r *registers) describe(register Attrs, size int) string {
	var text strings.Builder
	var previous *value
	first := wordOf(register)
	for word := first; (word-first)*wordLen < size; word++ {
		if !r.has(word) || r[word].value == nil {
			text.WriteString("(nothing)")
			continue
		}
		if held := r[word]; held.value != previous {
			text.WriteString("(" + held.value.String() + " from word " + strconv.Itoa(held.index) + ")")
			previous = held.value
		}
	}
	return text.String()
}
