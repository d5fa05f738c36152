package rtnl

import (
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

func family(addr netip.Addr) int {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// SetUp raises a link.
func (s *Socket) SetUp(index int) error {
	return s.change(unix.RTM_SETLINK, 0, upHeader(index))
}

// SetMAC sets a link's MAC.
func (s *Socket) SetMAC(index int, mac net.HardwareAddr) error {
	return s.change(unix.RTM_SETLINK, 0, linkHeader(index), nl.NewRtAttr(unix.IFLA_ADDRESS, mac))
}

// MaxAlias is the greatest length of a link's alias, in bytes.
const MaxAlias = 255

// SetAlias sets the alias of the host's link of that name, if that still exists. "" removes it.
func SetAlias(name, alias string) error {
	_, err := Request(unix.RTM_SETLINK, unix.NLM_F_ACK, linkHeader(0), nameAttr(name), nl.NewRtAttr(unix.IFLA_IFALIAS, []byte(alias)))
	if vanished(err) {
		return nil
	}
	return err
}

// AddrFlags are the IFA_F constants of an address.
type AddrFlags int

// AddAddr gives a link an address, and for IPv4 its subnet's broadcast address.
func (s *Socket) AddAddr(index int, addr netip.Prefix, flags AddrFlags) error {
	header := nl.NewIfAddrmsg(family(addr.Addr()))
	header.Index = uint32(index)
	header.Prefixlen = uint8(addr.Bits())
	parts := []nlsock.Part{header, addrAttr(unix.IFA_LOCAL, addr.Addr()), addrAttr(unix.IFA_ADDRESS, addr.Addr())}
	parts = append(parts, numberAttr(unix.IFA_FLAGS, int(flags)))
	if addr.Addr().Is4() && !addr.IsSingleIP() {
		parts = append(parts, addrAttr(unix.IFA_BROADCAST, netipx.PrefixLastIP(addr)))
	}
	return s.change(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_EXCL, parts...)
}

// Route is a unicast route. Only Dst and Link are required.
type Route struct {
	Dst                        netip.Prefix
	Gateway, Src               netip.Addr
	Link, Metric, Table, Scope int
}

// PrependRoute adds a route, as `ip route prepend` does, beside any others to the same
// destination.
func (s *Socket) PrependRoute(r Route) error {
	header := nl.NewRtMsg()
	header.Family = uint8(family(r.Dst.Addr()))
	header.Dst_len = uint8(r.Dst.Bits())
	header.Scope = uint8(r.Scope)
	parts := []nlsock.Part{header, addrAttr(unix.RTA_DST, r.Dst.Addr()), numberAttr(unix.RTA_OIF, r.Link)}
	if r.Gateway.IsValid() {
		if model.FamilyOf(r.Gateway) != model.FamilyOf(r.Dst.Addr()) {
			return unix.EAFNOSUPPORT
		}
		parts = append(parts, addrAttr(unix.RTA_GATEWAY, r.Gateway))
	}
	if r.Src.IsValid() {
		parts = append(parts, addrAttr(unix.RTA_PREFSRC, r.Src))
	}
	if r.Metric > 0 {
		parts = append(parts, numberAttr(unix.RTA_PRIORITY, r.Metric))
	}
	if r.Table > 0 {
		parts = append(parts, numberAttr(unix.RTA_TABLE, r.Table))
	}
	return s.change(unix.RTM_NEWROUTE, unix.NLM_F_CREATE, parts...)
}

// DeleteNeighbour drops the host's entry for an address on a link.
func DeleteNeighbour(index int, addr netip.Addr) error {
	header := &netlink.Ndmsg{Family: uint8(family(addr)), Index: uint32(index)}
	_, err := Request(unix.RTM_DELNEIGH, unix.NLM_F_ACK, header, addrAttr(unix.NDA_DST, addr))
	return err
}
