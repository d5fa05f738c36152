package nft

import (
	"encoding/binary"
	"math/bits"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// Label is one of the 128 flags that the kernel can keep with a tracked connection. Unlike the connection's
// mark, no other program's rule copies or overwrites them.
type Label uint8

// IsSet matches the packets of a connection that has the label.
func (l Label) IsSet() Exprs { return Tracked(expr.CtKeyLABELS).HasAny(l.bitmap()) }

// Set gives it the label, and leaves its others.
func (l Label) Set() Exprs {
	load := Constant(nftables.TypeCTLabel, l.bitmap()).Load(1)
	return append(load, &expr.Ct{Key: expr.CtKeyLABELS, Register: 1, SourceRegister: true})
}

// Among reports whether the labels of a connection, as the kernel lists them, have this one.
func (l Label) Among(labels [16]byte) bool {
	for i, bit := range l.bitmap() {
		if labels[i]&bit != 0 {
			return true
		}
	}
	return false
}

// bitmap returns the label as the kernel keeps it, in an array of the machine's words.
func (l Label) bitmap() (bitmap []byte) {
	var words [128 / bits.UintSize]uint
	words[l/bits.UintSize] = 1 << (l % bits.UintSize)
	for _, word := range words {
		if bits.UintSize == 64 {
			bitmap = binary.NativeEndian.AppendUint64(bitmap, uint64(word))
		} else {
			bitmap = binary.NativeEndian.AppendUint32(bitmap, uint32(word))
		}
	}
	return bitmap
}
