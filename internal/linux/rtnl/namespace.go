package rtnl

import (
	"errors"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

// Namespace is the network namespace that a request is about: Host, Current, or the ID that
// the host has for another.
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

func (ns Namespace) request(kind, flags int, parts ...nlsock.Part) (replies [][]byte, err error) {
	err = ns.withSocket(func(s *Socket) (err error) {
		replies, err = s.conn.Request(kind, flags, parts...)
		return err
	})
	return replies, err
}

// withSocket passes f the socket for the namespace. Current needs a new one each time, since a
// socket stays in the namespace in which it was made.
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

// target adds the namespace's ID to a request, as an attribute of the given kind.
func (ns Namespace) target(attr int, parts ...nlsock.Part) []nlsock.Part {
	if ns == Host || ns == Current {
		return parts
	}
	return append(parts, numberAttr(attr, int(ns)))
}

// vanished reports whether a request failed for want of its link or namespace.
func vanished(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EINVAL)
}
