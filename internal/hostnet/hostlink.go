package hostnet

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// HostLink is the host's own sibling of the containers' macvlan or ipvlan links.
// The kernel passes nothing between such a link and its parent, so this is the
// host's only way to them.
type HostLink struct {
	Name string `json:"name"`
	// Kind is "macvlan" or "ipvlan".
	Kind   string `json:"kind"`
	Parent string `json:"parent"`
	// Mode is an ipvlan's mode, which all links of one parent share.
	Mode string `json:"mode,omitempty"`
	MTU  int    `json:"mtu,omitempty"`
	// Addrs get a full-length prefix, so that the host's LAN traffic stays on
	// the parent.
	Addrs []netip.Addr `json:"addrs,omitempty"`
}

var ipvlanModes = map[string]netlink.IPVlanMode{
	"l2":  netlink.IPVLAN_MODE_L2,
	"l3":  netlink.IPVLAN_MODE_L3,
	"l3s": netlink.IPVLAN_MODE_L3S,
}

func (s *syncer) hostLink(want HostLink) {
	link := s.ensure(want.Kind, want.Name, want.create)
	if link == nil {
		return
	}
	var addrs []netip.Prefix
	for _, addr := range want.Addrs {
		addrs = append(addrs, netip.PrefixFrom(addr, addr.BitLen()))
	}
	s.quietIPv6(link, anyIPv6(addrs))
	// Otherwise both this link and the parent answer ARP for the host's address.
	s.sysctl(LinkSysctl4(want.Name, "arp_ignore"), "1")
	s.sysctl(LinkSysctl4(want.Name, "arp_announce"), "2")
	s.sysctl(LinkSysctl4(want.Name, "route_localnet"), "1")
	s.up(link)
	if have, err := link.Addrs(); !s.fail(want.Name, err) {
		s.assign(link, have, addrs)
	}
}

func (h HostLink) create() error {
	parent, err := DeviceNamed(h.Parent)
	if err != nil {
		return err
	}
	if parent == nil {
		return fmt.Errorf("its parent %s is missing", h.Parent)
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.ParentIndex, attrs.MTU = h.Name, parent.Index, h.MTU
	if h.Kind == "ipvlan" {
		return netlink.LinkAdd(&netlink.IPVlan{LinkAttrs: attrs, Mode: ipvlanModes[h.Mode]})
	}
	if attrs.HardwareAddr, err = net.ParseMAC(StableMAC(h.Name)); err != nil {
		return err
	}
	return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE})
}

// Remove deletes the link if it exists, and its routes with it.
func (h HostLink) Remove() error {
	link, err := DeviceNamed(h.Name)
	if link == nil || link.Kind != h.Kind {
		return err
	}
	return here.deleteLink(link.Index)
}
