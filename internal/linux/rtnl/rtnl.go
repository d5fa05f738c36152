// Package rtnl asks the kernel about any network namespace by its ID, without
// entering it.
package rtnl

import (
	"errors"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// Namespace is the target of a request.
type Namespace model.NSID

// Host is the namespace that the process started in.
const Host = Namespace(model.NoNSID)

// Current is the namespace that the calling thread is in, which needs no ID.
const Current = Host - 1

// HostInode returns the inode of the calling thread's network namespace, or 0.
func HostInode() uint64 {
	var st unix.Stat_t
	_ = unix.Stat("/proc/thread-self/ns/net", &st)
	return st.Ino
}

// hostSocket lasts as long as the process.
var hostSocket = sync.OnceValues(Open)

func request(kind, flags int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	return Host.request(kind, flags, parts...)
}

func (ns Namespace) request(kind, flags int, parts ...nl.NetlinkRequestData) (replies [][]byte, err error) {
	err = ns.withSocket(func(s *Socket) (err error) {
		replies, err = s.request(kind, flags, parts...)
		return err
	})
	return replies, err
}

// withSocket opens one for Current, since a socket stays in the namespace in which it
// was made.
func (ns Namespace) withSocket(f func(*Socket) error) error {
	open := hostSocket
	if ns == Current {
		open = Open
	}
	s, err := open()
	if err != nil {
		return err
	}
	if ns == Current {
		defer s.Close()
	}
	return f(s)
}

func consistent[T any](dump func() (T, error)) (list T, err error) {
	for range 20 {
		if list, err = dump(); !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	return list, err
}

func (ns Namespace) target(attr int, parts ...nl.NetlinkRequestData) []nl.NetlinkRequestData {
	if ns == Host || ns == Current {
		return parts
	}
	return append(parts, nl.NewRtAttr(attr, nl.Uint32Attr(uint32(ns))))
}

// vanished reports whether a request failed for want of its link or namespace.
func vanished(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EINVAL)
}
