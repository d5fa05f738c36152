package helper

import (
	"encoding/binary"

	"nomad-bridge-cni/internal/linux/rtnl"
)

// request is a message on the channel between a call and its helper process. It names a link
// to delete, and the process sends it back when it has done so. A request that names no link
// only carries a descriptor.
type request struct {
	namespace rtnl.Namespace
	index     int
}

const requestSize = 8

func (r request) encode() []byte {
	message := make([]byte, requestSize)
	binary.NativeEndian.PutUint32(message, uint32(r.namespace))
	binary.NativeEndian.PutUint32(message[4:], uint32(r.index))
	return message
}

func decodeRequest(message [requestSize]byte) request {
	return request{
		namespace: rtnl.Namespace(int32(binary.NativeEndian.Uint32(message[:]))),
		index:     int(int32(binary.NativeEndian.Uint32(message[4:]))),
	}
}
