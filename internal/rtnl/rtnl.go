// Package rtnl asks the kernel about any network namespace by its ID, without
// entering it.
package rtnl

import (
	"errors"
	"fmt"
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

// strict is a socket with strict checking, which the requests below need to
// name a namespace or filter a dump. It lasts as long as the process.
var strict = sync.OnceValues(func() (map[int]*nl.SocketHandle, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1),
		socket.SetReceiveTimeout(&nl.SocketTimeoutTv))
	if err != nil {
		return nil, fmt.Errorf("netlink strict checking needs Linux 4.20 or later: %w", err)
	}
	return map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}, nil
})

// request sends one message, and repeats a dump that a change interrupted.
func request(kind, flags int, parts ...nl.NetlinkRequestData) (replies [][]byte, err error) {
	req := nl.NewNetlinkRequest(kind, flags)
	if req.Sockets, err = strict(); err != nil {
		return nil, err
	}
	req.Data = parts
	return consistent(func() ([][]byte, error) { return req.Execute(unix.NETLINK_ROUTE, 0) })
}

// request uses a socket of its own for Current, since a socket stays in the
// namespace in which it was made.
func (ns Namespace) request(kind, flags int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	if ns != Current {
		return request(kind, flags, parts...)
	}
	req := nl.NewNetlinkRequest(kind, flags)
	req.Data = parts
	return consistent(func() ([][]byte, error) { return req.Execute(unix.NETLINK_ROUTE, 0) })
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
