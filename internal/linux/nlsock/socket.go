package nlsock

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

// bufferSize is that of the largest datagram that the kernel fills in a dump.
const bufferSize = 32 << 10

// ErrInterrupted says that a dump may have missed entries, since the table changed meanwhile.
var ErrInterrupted = nl.ErrDumpInterrupted

// Part is a piece of a request: its fixed header, or an attribute.
type Part = nl.NetlinkRequestData

// Bytes is a Part that is already encoded.
type Bytes []byte

// Len implements Part.
func (b Bytes) Len() int { return len(b) }

// Serialize implements Part.
func (b Bytes) Serialize() []byte { return b }

// Socket talks to the network namespace in which it was opened. It never blocks: the kernel
// answers a request within the system calls that send it and read the replies.
type Socket struct {
	fd int
	// mu keeps the requests of several goroutines apart, and guards the fields below.
	mu     sync.Mutex
	seq    uint32
	buffer []byte
}

// Open returns a socket in the calling thread's namespace. protocol is one of the NETLINK constants.
func Open(protocol int) (*Socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	return &Socket{fd: fd, buffer: make([]byte, bufferSize)}, nil
}

// Subscribe returns a socket that hears the events of multicast groups, such as
// unix.RTNLGRP_LINK. Take them from it with Read.
func Subscribe(protocol int, groups ...int) (*Socket, error) {
	s, err := Open(protocol)
	if err != nil {
		return nil, err
	}
	err = unix.Bind(s.fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(s.fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("subscribe to netlink events: %w", err)
	}
	return s, nil
}

// FD returns the descriptor, for polling it and for socket options.
func (s *Socket) FD() int { return s.fd }

// Close closes the socket.
func (s *Socket) Close() { _ = unix.Close(s.fd) }

// Request sends one message and returns the replies. It repeats a dump that was interrupted.
// A request that has no reply needs unix.NLM_F_ACK among its flags.
func (s *Socket) Request(kind, flags int, parts ...Part) ([][]byte, error) {
	return Consistent(func() (replies [][]byte, err error) {
		keep := func(reply []byte) { replies = append(replies, slices.Clone(reply)) }
		err = s.Visit(keep, kind, flags, parts...)
		return replies, err
	})
}

// Consistent repeats a dump, a bounded number of times, until no change has interrupted it.
func Consistent[T any](dump func() (T, error)) (list T, err error) {
	const attempts = 20
	for range attempts {
		list, err = dump()
		if !errors.Is(err, ErrInterrupted) {
			break
		}
	}
	return list, err
}

// Visit is Request for dumps that are too large to keep. It passes each reply to visit, which
// must neither keep it nor use the socket. It does not repeat a dump that was interrupted.
func (s *Socket) Visit(visit func(reply []byte), kind, flags int, parts ...Part) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.Send(kind, flags, parts...); err != nil {
		return err
	}
	return s.Receive(visit)
}

// Send is the first half of Visit, for a caller that has the socket to itself.
func (s *Socket) Send(kind, flags int, parts ...Part) error {
	s.seq++
	request := nl.NewNetlinkRequest(kind, flags)
	request.Seq = s.seq
	request.Data = parts
	err := unix.Sendto(s.fd, request.Serialize(), 0, nil)
	return err
}

// Change is a request that has no reply.
type Change struct {
	Kind, Flags int
	Parts       []Part
}

// ChangeAll sends some changes in one system call, so that no signal can end the process between two of
// them. The kernel tries each, whatever has become of those before it.
func (s *Socket) ChangeAll(changes ...Change) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var batch []byte
	for i, change := range changes {
		request := nl.NewNetlinkRequest(change.Kind, change.Flags|unix.NLM_F_ACK)
		request.Seq = s.seq + 1 + uint32(i)
		request.Data = change.Parts
		batch = append(batch, request.Serialize()...)
	}
	if err := unix.Sendto(s.fd, batch, 0, nil); err != nil {
		return err
	}
	for range changes {
		s.seq++
		err = errors.Join(err, s.Receive(func([]byte) {}))
	}
	return err
}

// Receive is the second half of Visit.
func (s *Socket) Receive(visit func(reply []byte)) error {
	var interrupted error
	for {
		messages, err := s.Read()
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Seq != s.seq { // what is left of an earlier request that failed
				continue
			}
			if m.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = ErrInterrupted
			}
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				if err := errorIn(m.Data); err != nil {
					return err
				}
				return interrupted
			}
			visit(m.Data)
			if m.Header.Flags&unix.NLM_F_MULTI == 0 {
				return nil
			}
		}
	}
}

// errorIn returns the error with which a request's last message begins, or nil.
func errorIn(data []byte) error {
	if len(data) < 4 {
		return nil
	}
	code := int32(binary.NativeEndian.Uint32(data))
	if code == 0 {
		return nil
	}
	return unix.Errno(-code)
}

// Read returns the messages of the next datagram, which are valid until the socket is used
// again. The error is unix.EAGAIN if there is none, and unix.ENOBUFS if events have been lost.
// The caller must have the socket to itself.
func (s *Socket) Read() ([]syscall.NetlinkMessage, error) {
	size, _, err := unix.Recvfrom(s.fd, s.buffer, unix.MSG_DONTWAIT|unix.MSG_TRUNC)
	if err != nil {
		return nil, err
	}
	if size > len(s.buffer) {
		return nil, unix.EMSGSIZE
	}
	return syscall.ParseNetlinkMessage(s.buffer[:aligned(size)])
}
