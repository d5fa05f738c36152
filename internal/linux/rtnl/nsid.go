package rtnl

import (
	"fmt"
	"runtime"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

// NSIDs lists the IDs that the host has for other namespaces, and reports whether
// those are certain to be all. Recent kernels end the dump after one buffer, as if
// it were complete: at about 1,150 IDs, or at 130 if memory is fragmented.
func NSIDs() (ids []model.NSID, complete bool, err error) {
	socket, err := nlsock.Open(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, false, fmt.Errorf("list namespaces: %w", err)
	}
	defer socket.Close()
	// The kernel uses a large buffer only for a socket that has been read before.
	for range 3 {
		ids, complete, err = dumpNSIDs(socket)
		if err != nil {
			return nil, false, fmt.Errorf("list namespaces: %w", err)
		}
		if complete {
			break
		}
	}
	return ids, complete, nil
}

// dumpNSIDs takes a dump for complete if it left room in the first buffer, or went
// on beyond it. The kernel fills that buffer during the send, and charges it to the
// socket, which tells its size.
func dumpNSIDs(socket *nlsock.Socket) (ids []model.NSID, complete bool, err error) {
	const overhead = 2048 // more than the part of a buffer that holds no messages
	if err := socket.Send(unix.RTM_GETNSID, unix.NLM_F_DUMP, nl.NewRtGenMsg()); err != nil {
		return nil, false, err
	}
	buffer, err := unix.GetsockoptInt(socket.FD(), unix.SOL_SOCKET, unix.SO_MEMINFO)
	if err != nil {
		return nil, false, err
	}
	size := 0
	err = socket.Receive(func(reply []byte) {
		ids = append(ids, parseNSID(reply))
		size += unix.NLMSG_HDRLEN + len(reply)
	})
	if err != nil {
		return nil, false, err
	}
	leftRoom := size < buffer-overhead
	wentOn := size > buffer
	return ids, leftRoom || wentOn, nil
}

// NSIDOf returns the ID that Host or Current has for the namespace open at fd, or
// model.NoNSID.
func (ns Namespace) NSIDOf(fd int) (model.NSID, error) { return ns.nsid(unix.NETNSA_FD, fd) }

// HostNSID returns the ID that the host has for itself, or model.NoNSID. It gets one
// when a request by NSID describes a link whose parent is on the host.
func HostNSID() (model.NSID, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return Host.nsid(unix.NETNSA_PID, unix.Gettid())
}

func (ns Namespace) nsid(attr, value int) (model.NSID, error) {
	replies, err := ns.request(unix.RTM_GETNSID, 0, nl.NewRtGenMsg(), numberAttr(attr, value))
	if err != nil || len(replies) == 0 {
		return model.NoNSID, err
	}
	return parseNSID(replies[0]), nil
}

// SetNSID gives the namespace open at fd an ID: any free one for model.NoNSID.
func SetNSID(fd int, id model.NSID) error {
	_, err := Request(unix.RTM_NEWNSID, unix.NLM_F_ACK, nl.NewRtGenMsg(),
		numberAttr(unix.NETNSA_FD, fd), numberAttr(unix.NETNSA_NSID, int(id)))
	return err
}

func parseNSID(reply []byte) model.NSID {
	attrs := nlsock.AttrsOf(reply, nl.NewRtGenMsg().Len())
	return model.NSID(attrs.Int(unix.NETNSA_NSID, int(model.NoNSID)))
}
