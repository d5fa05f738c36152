package rtnl

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Socket makes requests in the namespace in which it was opened. The netlink library
// builds the messages. Its own sockets go through the runtime's poller and allocate 64 KiB
// for every reply, which adds up over the forty requests of an ADD.
type Socket struct {
	fd int
	// mu guards the rest.
	mu  sync.Mutex
	seq uint32
	// buffer is as large as any that the kernel fills in a dump.
	buffer []byte
}

// Open returns a socket in the calling thread's namespace.
func Open() (*Socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	// Requests need this to name a namespace or filter a dump.
	if err := unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return nil, errors.Join(fmt.Errorf("netlink strict checking needs Linux 4.20 or later: %w", err), unix.Close(fd))
	}
	return &Socket{fd: fd, buffer: make([]byte, 32<<10)}, nil
}

// Close closes the socket.
func (s *Socket) Close() { _ = unix.Close(s.fd) }

// request sends one message, and repeats a dump that a change interrupted.
func (s *Socket) request(kind, flags int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	return consistent(func() (replies [][]byte, err error) {
		err = s.exchange(kind, flags, parts, func(reply []byte) { replies = append(replies, slices.Clone(reply)) })
		return replies, err
	})
}

// exchange passes each reply to visit, which must neither keep it nor make a request. The
// kernel answers within the system calls, so there is never anything to wait for.
func (s *Socket) exchange(kind, flags int, parts []nl.NetlinkRequestData, visit func([]byte)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	req := nl.NewNetlinkRequest(kind, flags)
	s.seq++
	req.Seq, req.Data = s.seq, parts
	if _, err := unix.Write(s.fd, req.Serialize()); err != nil {
		return err
	}
	for interrupted := error(nil); ; {
		size, _, err := unix.Recvfrom(s.fd, s.buffer, unix.MSG_DONTWAIT|unix.MSG_TRUNC)
		if err != nil {
			return err
		} else if size > len(s.buffer) {
			return unix.EMSGSIZE
		}
		messages, err := syscall.ParseNetlinkMessage(s.buffer[:(size+unix.NLMSG_ALIGNTO-1)&^(unix.NLMSG_ALIGNTO-1)])
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Seq != s.seq { // the rest of a request that failed
				continue
			}
			if m.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = nl.ErrDumpInterrupted
			}
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				if len(m.Data) >= 4 && binary.NativeEndian.Uint32(m.Data) != 0 {
					return unix.Errno(-binary.NativeEndian.Uint32(m.Data))
				}
				return interrupted
			}
			if visit(m.Data); m.Header.Flags&unix.NLM_F_MULTI == 0 {
				return nil
			}
		}
	}
}

// attribute returns the value of an attribute in a list, or nil.
func attribute(list []byte, kind uint16) []byte {
	for len(list) >= unix.SizeofRtAttr {
		size := int(binary.NativeEndian.Uint16(list))
		if size < unix.SizeofRtAttr || size > len(list) {
			break
		}
		if binary.NativeEndian.Uint16(list[2:])&nl.NLA_TYPE_MASK == kind {
			return list[unix.SizeofRtAttr:size]
		}
		list = list[min(len(list), (size+unix.RTA_ALIGNTO-1)&^(unix.RTA_ALIGNTO-1)):]
	}
	return nil
}

// number returns the value of a 32-bit attribute, or fallback.
func number(list []byte, kind uint16, fallback int) int {
	if value := attribute(list, kind); len(value) == 4 {
		return int(int32(binary.NativeEndian.Uint32(value)))
	}
	return fallback
}

func numberAttr(kind, value int) *nl.RtAttr { return nl.NewRtAttr(kind, nl.Uint32Attr(uint32(value))) }
