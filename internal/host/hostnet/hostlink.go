package hostnet

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

var ipvlanModes = map[string]netlink.IPVlanMode{
	"l2":  netlink.IPVLAN_MODE_L2,
	"l3":  netlink.IPVLAN_MODE_L3,
	"l3s": netlink.IPVLAN_MODE_L3S,
}

// hostLink syncs the link through which the host reaches a macvlan or ipvlan network's containers.
func (s *pass) hostLink(want model.HostLink) {
	link := s.ensure(want.Kind, want.Name, func() error { return createHostLink(want) })
	if link == nil {
		return
	}
	var addrs []netip.Prefix
	for _, addr := range want.Addrs {
		addrs = append(addrs, netip.PrefixFrom(addr, addr.BitLen()))
	}
	s.quietIPv6(link, anyIPv6(addrs))
	// Otherwise both this link and the parent answer ARP for the host's address.
	s.sysctl(sysctl.IPv4(want.Name, "arp_ignore"), "1")
	s.sysctl(sysctl.IPv4(want.Name, "arp_announce"), "2")
	if want.Localnet {
		s.sysctl(localnet(want.Name), "1")
	}
	s.up(link)
	s.assign(link, addrs)
}

func createHostLink(h model.HostLink) error {
	parent, err := rtnl.Host.LinkNamed(h.Parent)
	if err != nil {
		return err
	}
	if parent == nil {
		return fmt.Errorf("its parent %s is missing", h.Parent)
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = h.Name
	attrs.ParentIndex = parent.Index
	attrs.MTU = h.MTU
	if h.Kind == "ipvlan" {
		return netlink.LinkAdd(&netlink.IPVlan{LinkAttrs: attrs, Mode: ipvlanModes[h.Mode]})
	}
	attrs.HardwareAddr, err = net.ParseMAC(StableMAC(h.Name))
	if err != nil {
		return err
	}
	return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE})
}
