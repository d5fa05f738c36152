package rtnl

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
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

// Addrs returns the addresses of one link, or of all links for index 0.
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
	replies, err := s.conn.Request(unix.RTM_GETADDR, unix.NLM_F_DUMP, ns.target(unix.IFA_TARGET_NETNSID, header)...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	var found []Addr
	for _, reply := range replies {
		msg := nl.DeserializeIfAddrmsg(reply)
		attrs := nlsock.AttrsOf(reply, msg.Len())
		// On a point-to-point link IFA_ADDRESS is the peer's. IPv6 sends IFA_LOCAL only there.
		addr := cmp.Or(attrs.Addr(unix.IFA_LOCAL), attrs.Addr(unix.IFA_ADDRESS))
		wanted := index == 0 || int(msg.Index) == index
		if wanted && addr.IsValid() {
			found = append(found, Addr{Prefix: netip.PrefixFrom(addr, int(msg.Prefixlen)), Link: int(msg.Index), Flags: msg.Flags})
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
