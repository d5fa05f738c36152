package nft

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// Key encodes an element's key or value. As Concatenate does, it pads each of several parts to four bytes.
func Key(parts ...[]byte) string {
	if len(parts) == 1 {
		return string(parts[0])
	}
	const longest = 64 // NFT_DATA_VALUE_MAXLEN
	var zeros [3]byte
	joined := make([]byte, 0, longest)
	for _, part := range parts {
		joined = append(joined, part...)
		joined = append(joined, zeros[:-len(part)&3]...)
	}
	return string(joined)
}

// LinkName encodes the whole name of a link.
func LinkName(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

// Native encodes a number of the kernel's own, such as a mark.
func Native(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }

// Big16 encodes a number of a header, such as a port.
func Big16(v uint16) []byte { return binary.BigEndian.AppendUint16(nil, v) }
