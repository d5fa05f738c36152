package hostnet

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
)

// Bridge is a bridge that containers are ports of. If someone else created it,
// its MAC, its MTU and its other addresses are left as they are.
type Bridge struct {
	Name          string `json:"name"`
	MAC           string `json:"mac"`
	MTU           int    `json:"mtu"`
	Promisc       bool   `json:"promisc,omitempty"`
	VLANFiltering bool   `json:"vlanFiltering,omitempty"`
	// Gateways are the host's addresses in the containers' subnets.
	Gateways []netip.Prefix `json:"gateways,omitempty"`
	// Localnet lets clients on 127.0.0.1 reach mapped ports.
	Localnet bool `json:"localnet,omitempty"`
}

var thisBoot = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Sprintf("%s%d ", id, HostInode())
})

// StableMAC returns a MAC for a link of ours that is the same until the next
// boot, so that containers' neighbour entries outlive the link, and that
// differs between hosts on one LAN.
func StableMAC(name string) string {
	sum := sha256.Sum256([]byte(thisBoot() + name))
	sum[0] = sum[0]&^0x01 | 0x02 // unicast, locally administered
	return net.HardwareAddr(sum[:6]).String()
}

func (s *syncer) bridge(want Bridge) {
	link := s.ensure("bridge", want.Name, want.create)
	if link == nil {
		return
	}
	if link.Ours() {
		s.quietIPv6(link, anyIPv6(want.Gateways))
		if link.MTU != want.MTU {
			s.change(LinkChange, fmt.Sprintf("%s has MTU %d, not %d", link.Name, link.MTU, want.MTU), func() error {
				return netlink.LinkSetMTU(device(link.Index), want.MTU)
			})
		}
	}
	s.up(link)
	if have, err := link.Addrs(); !s.fail(want.Name, err) {
		s.assign(link, have, want.Gateways)
	}
	if want.Localnet {
		s.sysctl(LinkSysctl4(want.Name, "route_localnet"), "1")
	}
}

func (b Bridge) create() (err error) {
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}
	bridge.Name = b.Name
	// A bridge without a MAC of its own borrows its ports', which come and go.
	if bridge.HardwareAddr, err = net.ParseMAC(b.MAC); err != nil {
		return err
	}
	if b.VLANFiltering {
		bridge.VlanFiltering = &b.VLANFiltering
	}
	if err := netlink.LinkAdd(bridge); err != nil {
		return err
	}
	// An MTU given at creation would last only until the last port leaves.
	if err := netlink.LinkSetMTU(bridge, b.MTU); err != nil || !b.Promisc {
		return err
	}
	return netlink.SetPromiscOn(bridge)
}

// Retire undoes what old asked of a bridge and keep no longer does. keep is nil if
// nothing needs the bridge, which is then deleted once it has no ports, provided
// that we created it.
func Retire(old Bridge, keep *Bridge) error {
	link, err := DeviceNamed(old.Name)
	if link == nil || (keep != nil && !link.Ours()) {
		return err
	}
	if keep == nil {
		links, err := here.links()
		ports := slices.DeleteFunc(links, func(l netlink.Link) bool { return l.Attrs().MasterIndex != link.Index })
		switch {
		case err != nil || slices.ContainsFunc(ports, func(l netlink.Link) bool { return l.Type() == "veth" }):
			return err
		case link.Ours() && len(ports) == 0:
			return here.deleteLink(link.Index)
		case old.Localnet: // its guard is about to go
			return LinkSysctl4(old.Name, "route_localnet").Set("0")
		}
		return nil
	}
	have, err := link.Addrs()
	for _, gateway := range old.Gateways {
		if slices.Contains(have, gateway) && !slices.Contains(keep.Gateways, gateway) {
			err = errors.Join(err, netlink.AddrDel(device(link.Index), &netlink.Addr{IPNet: IPNet(gateway)}))
		}
	}
	return err
}
