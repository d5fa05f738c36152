package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// NSID is the host namespace's number for another network namespace. The kernel
// answers requests that name one for as long as anything holds that namespace,
// with or without a path to it.
type NSID int32

// here addresses the host's own namespace.
const here NSID = -1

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

func consistent[T any](dump func() (T, error)) (list T, err error) {
	for range 20 {
		if list, err = dump(); !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	return list, err
}

func (id NSID) target(attr int, parts ...nl.NetlinkRequestData) []nl.NetlinkRequestData {
	if id == here {
		return parts
	}
	return append(parts, nl.NewRtAttr(attr, nl.Uint32Attr(uint32(id))))
}

func linkHeader(index int) *nl.IfInfomsg {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	return header
}

// vanished reports whether a request failed for want of its link or namespace.
func vanished(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EINVAL)
}

// getLink returns nil if there is no such link or namespace.
func (id NSID) getLink(parts ...nl.NetlinkRequestData) (netlink.Link, error) {
	replies, err := request(unix.RTM_GETLINK, 0, id.target(unix.IFLA_TARGET_NETNSID, parts...)...)
	if vanished(err) {
		return nil, nil
	}
	if err != nil || len(replies) == 0 {
		return nil, fmt.Errorf("look up a link: %w", err)
	}
	return netlink.LinkDeserialize(nil, replies[0])
}

func (id NSID) linkAt(index int) (netlink.Link, error) {
	return id.getLink(linkHeader(index))
}

func (id NSID) linkNamed(name string) (netlink.Link, error) {
	return id.getLink(linkHeader(0), nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
}

func (id NSID) links() ([]netlink.Link, error) {
	replies, err := request(unix.RTM_GETLINK, unix.NLM_F_DUMP, id.target(unix.IFLA_TARGET_NETNSID, linkHeader(0))...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("list links: %w", err)
	}
	links := make([]netlink.Link, len(replies))
	for i, reply := range replies {
		if links[i], err = netlink.LinkDeserialize(nil, reply); err != nil {
			return nil, err
		}
	}
	return links, nil
}

func (id NSID) deleteLink(index int) error {
	_, err := request(unix.RTM_DELLINK, unix.NLM_F_ACK, id.target(unix.IFLA_TARGET_NETNSID, linkHeader(index))...)
	if vanished(err) {
		return nil
	}
	return err
}

// address is one address of a link.
type address struct {
	netip.Prefix
	link  int
	flags uint8
}

func (a address) tentative() bool { return a.flags&unix.IFA_F_TENTATIVE != 0 }

// addresses returns those of one link, or of all for index 0.
func (id NSID) addresses(index int) ([]address, error) {
	header := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	header.Index = uint32(index)
	replies, err := request(unix.RTM_GETADDR, unix.NLM_F_DUMP, id.target(unix.IFA_TARGET_NETNSID, header)...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	var found []address
	for _, reply := range replies {
		msg := nl.DeserializeIfAddrmsg(reply)
		attrs, err := nl.ParseRouteAttrAsMap(reply[msg.Len():])
		if err != nil {
			return nil, err
		}
		local, ok := attrs[unix.IFA_LOCAL]
		if !ok {
			local = attrs[unix.IFA_ADDRESS]
		}
		if addr, ok := netip.AddrFromSlice(local.Value); ok && (index == 0 || int(msg.Index) == index) {
			found = append(found, address{netip.PrefixFrom(addr, int(msg.Prefixlen)), int(msg.Index), msg.Flags})
		}
	}
	return found, nil
}

// usable returns the addresses that are neither loopback nor link-local IPv6.
func usable(addrs []address) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, a := range addrs {
		if ip := a.Addr(); !ip.IsLoopback() && (ip.Is4() || !ip.IsLinkLocalUnicast()) {
			prefixes = append(prefixes, a.Prefix)
		}
	}
	return prefixes
}

// nsids lists the IDs in replies to RTM_GETNSID.
func nsids(replies [][]byte) ([]NSID, error) {
	var ids []NSID
	for _, reply := range replies {
		attrs, err := nl.ParseRouteAttrAsMap(reply[nl.NewRtGenMsg().Len():])
		if err != nil {
			return nil, err
		}
		if value := attrs[unix.NETNSA_NSID].Value; len(value) == 4 {
			ids = append(ids, NSID(nl.NativeEndian().Uint32(value)))
		}
	}
	return ids, nil
}

// nsidOf returns the ID of the namespace open at fd, or -1 if it has none.
func nsidOf(fd int) (NSID, error) {
	replies, err := request(unix.RTM_GETNSID, 0, nl.NewRtGenMsg(), nl.NewRtAttr(unix.NETNSA_FD, nl.Uint32Attr(uint32(fd))))
	if err != nil {
		return here, err
	}
	ids, err := nsids(replies)
	if err != nil || len(ids) == 0 {
		return here, err
	}
	return ids[0], nil
}

func setNSID(fd int, id NSID) error {
	_, err := request(unix.RTM_NEWNSID, unix.NLM_F_ACK, nl.NewRtGenMsg(),
		nl.NewRtAttr(unix.NETNSA_FD, nl.Uint32Attr(uint32(fd))), nl.NewRtAttr(unix.NETNSA_NSID, nl.Uint32Attr(uint32(id))))
	return err
}
