package hostports

import (
	"encoding/binary"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// From linux/inet_diag.h.
const (
	requestSize, replySize = 56, 72

	attrFilter = 1  // INET_DIAG_REQ_BYTECODE
	attrV6Only = 11 // INET_DIAG_SKV6ONLY
	attrMark   = 15 // INET_DIAG_MARK

	portAtLeast, portAtMost = 2, 3 // INET_DIAG_BC_S_GE, INET_DIAG_BC_S_LE

	unconnected, listening = 7, 10 // TCP_CLOSE, TCP_LISTEN
)

// list asks the kernel for the sockets that take new clients on a range of ports. It leaves out those of the
// agent's resolver, whose rules keep their clients from every mapping.
func list(protocol portmap.Protocol, first, last uint16) (sockets []Socket, err error) {
	if protocol == portmap.SCTP {
		if _, err := os.Stat("/proc/net/sctp"); os.IsNotExist(err) {
			return nil, nil // asking would load the module
		}
	}
	state := listening
	if protocol == portmap.UDP {
		state = unconnected
	}
	diag, err := nlsock.Open(unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, err
	}
	defer diag.Close()
	filter := nl.NewRtAttr(attrFilter, portFilter(first, last))
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		header := make(nlsock.Bytes, requestSize) // struct inet_diag_req_v2
		header[0] = family
		header[1] = protocol.Number()
		binary.NativeEndian.PutUint32(header[4:], 1<<state)
		replies, err := diag.Request(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, header, filter)
		if err != nil {
			return nil, err
		}
		for _, reply := range replies {
			if nlsock.AttrsOf(reply, replySize).Uint32(attrMark) == model.ResolverMark {
				continue
			}
			s, err := parse(protocol, reply)
			if err != nil {
				return nil, err
			}
			sockets = append(sockets, s)
		}
	}
	return sockets, nil
}

// portFilter returns a program of two comparisons. Each has the distance to jump if it
// holds, that if it does not, and its port. A jump past the end rejects the socket.
func portFilter(first, last uint16) (program []byte) {
	const size, pastEnd = 8, 4
	compare := func(operation byte, port, remaining uint16) {
		program = binary.NativeEndian.AppendUint16(append(program, operation, size), remaining+pastEnd)
		program = binary.NativeEndian.AppendUint16(append(program, 0, 0), port)
	}
	compare(portAtLeast, first, 2*size)
	compare(portAtMost, last, size)
	return program
}

// parse reads a struct inet_diag_msg and its attributes.
func parse(protocol portmap.Protocol, reply []byte) (Socket, error) {
	const portAt, addrAt, inodeAt = 4, 8, 68
	if len(reply) < replySize {
		return Socket{}, unix.EBADMSG
	}
	addr := netip.AddrFrom16([16]byte(reply[addrAt:])).Unmap()
	if reply[0] == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(reply[addrAt:]))
	}
	v6Only := nlsock.AttrsOf(reply, replySize).Get(attrV6Only)
	takesIPv4 := len(v6Only) == 0 || v6Only[0] == 0
	return Socket{
		Protocol:  protocol,
		AddrPort:  netip.AddrPortFrom(addr, binary.BigEndian.Uint16(reply[portAt:])),
		DualStack: addr == netip.IPv6Unspecified() && takesIPv4,
		Inode:     binary.NativeEndian.Uint32(reply[inodeAt:]),
	}, nil
}
