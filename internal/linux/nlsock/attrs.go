package nlsock

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Attrs is a list of netlink attributes, as the kernel has encoded it. Whatever follows a
// malformed attribute counts as absent.
type Attrs []byte

// AttrsOf returns the attributes that follow a message's fixed header.
func AttrsOf(message []byte, headerSize int) Attrs { return message[min(headerSize, len(message)):] }

// Get returns the value of the first attribute of a kind, or nil. It is not a copy.
func (a Attrs) Get(kind uint16) []byte {
	for len(a) >= unix.NLA_HDRLEN {
		size := int(binary.NativeEndian.Uint16(a))
		if size < unix.NLA_HDRLEN || size > len(a) {
			return nil
		}
		if binary.NativeEndian.Uint16(a[2:])&nl.NLA_TYPE_MASK == kind {
			return a[unix.NLA_HDRLEN:size]
		}
		a = a[min(aligned(size), len(a)):]
	}
	return nil
}

// Nested returns the attributes within an attribute.
func (a Attrs) Nested(kind uint16) Attrs { return a.Get(kind) }

// Int returns a signed 32-bit attribute in the host's byte order, or fallback if there is none.
func (a Attrs) Int(kind uint16, fallback int) int {
	value := a.Get(kind)
	if len(value) != 4 {
		return fallback
	}
	return int(int32(binary.NativeEndian.Uint32(value)))
}

// Uint32 returns an unsigned 32-bit attribute in the host's byte order, or 0.
func (a Attrs) Uint32(kind uint16) uint32 { return uint32(a.Int(kind, 0)) }

// Uint8 returns an attribute of one byte, or 0.
func (a Attrs) Uint8(kind uint16) uint8 {
	value := a.Get(kind)
	if len(value) != 1 {
		return 0
	}
	return value[0]
}

// Text returns a string attribute without its final zero.
func (a Attrs) Text(kind uint16) string { return unix.ByteSliceToString(a.Get(kind)) }

// Addr returns an IP address, or the zero value.
func (a Attrs) Addr(kind uint16) netip.Addr {
	addr, _ := netip.AddrFromSlice(a.Get(kind))
	return addr
}

// aligned rounds a size up to where the next attribute or message begins.
func aligned(size int) int { return (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }
