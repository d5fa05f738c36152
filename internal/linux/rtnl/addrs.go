package rtnl

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Addr is one address of a link.
type Addr struct {
	netip.Prefix
	Link int
	// Flags are the kernel's IFA_F bits.
	Flags uint8
}

// Tentative reports whether duplicate address detection is still under way.
func (a Addr) Tentative() bool { return a.Flags&unix.IFA_F_TENTATIVE != 0 }

// Usable reports whether the address is neither loopback nor link-local IPv6.
func (a Addr) Usable() bool {
	ip := a.Addr()
	return !ip.IsLoopback() && (ip.Is4() || !ip.IsLinkLocalUnicast())
}

// Addrs returns those of one link, or of all for index 0.
func (ns Namespace) Addrs(index int) (addrs []Addr, err error) {
	err = ns.withSocket(func(s *Socket) (err error) {
		addrs, err = s.addrs(ns, index)
		return err
	})
	return addrs, err
}

// Addrs is Namespace.Addrs for the socket's namespace.
func (s *Socket) Addrs(index int) ([]Addr, error) { return s.addrs(Current, index) }

func (s *Socket) addrs(ns Namespace, index int) ([]Addr, error) {
	header := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	header.Index = uint32(index)
	replies, err := s.request(unix.RTM_GETADDR, unix.NLM_F_DUMP, ns.target(unix.IFA_TARGET_NETNSID, header)...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	var found []Addr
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
			found = append(found, Addr{netip.PrefixFrom(addr, int(msg.Prefixlen)), int(msg.Index), msg.Flags})
		}
	}
	return found, nil
}

// UsableAddrs returns the usable addresses of one link.
func (ns Namespace) UsableAddrs(index int) (prefixes []netip.Prefix, err error) {
	addrs, err := ns.Addrs(index)
	for _, a := range addrs {
		if a.Usable() {
			prefixes = append(prefixes, a.Prefix)
		}
	}
	return prefixes, err
}
