package rtnl

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// NSIDs lists the IDs that the host has for other namespaces, and reports whether
// those are certain to be all. Recent kernels end the dump after one buffer, as if
// it were complete: at about 1,150 IDs, or at 130 if memory is fragmented.
func NSIDs() (ids []model.NSID, complete bool, err error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, false, fmt.Errorf("list namespaces: %w", err)
	}
	defer socket.Close()
	// The kernel uses a large buffer only for a socket that has been read before.
	for range 3 {
		if ids, complete, err = dumpNSIDs(socket); err != nil {
			return nil, false, fmt.Errorf("list namespaces: %w", err)
		} else if complete {
			break
		}
	}
	return ids, complete, nil
}

// dumpNSIDs takes a dump for complete if it left room in the first buffer, or went
// on beyond it. The kernel fills that buffer during the send, and charges it to the
// socket, which tells its size.
func dumpNSIDs(socket *nl.NetlinkSocket) (ids []model.NSID, complete bool, err error) {
	const overhead = 2048 // more than the part of a buffer that holds no messages
	req := nl.NewNetlinkRequest(unix.RTM_GETNSID, unix.NLM_F_DUMP)
	req.AddData(nl.NewRtGenMsg())
	if err := errors.Join(socket.SetReceiveTimeout(&nl.SocketTimeoutTv), socket.Send(req)); err != nil {
		return nil, false, err
	}
	buffer, err := unix.GetsockoptInt(socket.GetFd(), unix.SOL_SOCKET, unix.SO_MEMINFO)
	if err != nil {
		return nil, false, err
	}
	for size := 0; ; {
		messages, _, err := socket.Receive()
		if err != nil {
			return nil, false, err
		}
		for _, m := range messages {
			if m.Header.Type != unix.RTM_NEWNSID { // the end, or an error
				if code := int32(nl.NativeEndian().Uint32(m.Data)); code != 0 {
					return nil, false, unix.Errno(-code)
				}
				return ids, size < buffer-overhead || size > buffer, nil
			}
			id, err := parseNSID(m.Data)
			if err != nil {
				return nil, false, err
			}
			ids, size = append(ids, id), size+int(m.Header.Len)
		}
	}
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
	replies, err := ns.request(unix.RTM_GETNSID, 0, nl.NewRtGenMsg(), nl.NewRtAttr(attr, nl.Uint32Attr(uint32(value))))
	if err != nil || len(replies) == 0 {
		return model.NoNSID, err
	}
	return parseNSID(replies[0])
}

// SetNSID gives the namespace open at fd an ID: any free one for model.NoNSID.
func SetNSID(fd int, id model.NSID) error {
	_, err := request(unix.RTM_NEWNSID, unix.NLM_F_ACK, nl.NewRtGenMsg(),
		nl.NewRtAttr(unix.NETNSA_FD, nl.Uint32Attr(uint32(fd))), nl.NewRtAttr(unix.NETNSA_NSID, nl.Uint32Attr(uint32(id))))
	return err
}

func parseNSID(reply []byte) (model.NSID, error) {
	attrs, err := nl.ParseRouteAttrAsMap(reply[nl.NewRtGenMsg().Len():])
	if value := attrs[unix.NETNSA_NSID].Value; len(value) == 4 {
		return model.NSID(nl.NativeEndian().Uint32(value)), nil
	}
	return model.NoNSID, err
}
