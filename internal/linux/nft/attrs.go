package nft

import (
	"encoding/binary"
	"iter"
	"strings"

	"golang.org/x/sys/unix"
)

// Attrs is a list of netlink attributes, as the kernel sent it.
type Attrs []byte

// All yields each attribute's type and value.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= unix.SizeofNlAttr; {
			size := int(binary.NativeEndian.Uint16(rest))
			kind := binary.NativeEndian.Uint16(rest[2:]) &^ unix.NLA_F_NESTED
			if size < unix.SizeofNlAttr || size > len(rest) {
				return
			}
			if !yield(kind, rest[unix.SizeofNlAttr:size]) {
				return
			}
			padded := (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
			rest = rest[min(len(rest), padded):]
		}
	}
}

// Get returns the value of an attribute, or nil.
func (a Attrs) Get(kind uint16) Attrs {
	for found, value := range a.All() {
		if found == kind {
			return value
		}
	}
	return nil
}

// Text reads a value as a C string.
func (a Attrs) Text() string {
	text, _, _ := strings.Cut(string(a), "\x00")
	return text
}

// Number reads a value as an integer in network order.
func (a Attrs) Number() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}

// data returns the bytes that an attribute wraps in NFTA_DATA_VALUE.
func (a Attrs) data(kind uint16) string { return string(a.Get(kind).Get(unix.NFTA_DATA_VALUE)) }
