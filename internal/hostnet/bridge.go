package hostnet

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sysctl"

	"github.com/vishvananda/netlink"
)

var thisBoot = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Sprintf("%s%d ", id, rtnl.HostInode())
})

// StableMAC returns a MAC for a link of ours that is the same until the next
// boot, so that containers' neighbour entries outlive the link, and that
// differs between hosts on one LAN.
func StableMAC(name string) string {
	sum := sha256.Sum256([]byte(thisBoot() + name))
	sum[0] = sum[0]&^0x01 | 0x02 // unicast, locally administered
	return net.HardwareAddr(sum[:6]).String()
}

func (s *syncer) bridge(want model.Bridge) {
	link := s.ensure("bridge", want.Name, func() error { return createBridge(want) })
	if link == nil {
		return
	}
	if Ours(link) {
		s.quietIPv6(link, anyIPv6(want.Gateways))
		if link.MTU != want.MTU {
			s.change(model.LinkDrift, fmt.Sprintf("%s has MTU %d, not %d", link.Name, link.MTU, want.MTU), func() error {
				return netlink.LinkSetMTU(rtnl.Device(link.Index), want.MTU)
			})
		}
	}
	s.up(link)
	if have, err := rtnl.Host.UsableAddrs(link.Index); !s.fail(want.Name, err) {
		s.assign(link, have, want.Gateways)
	}
	if want.Localnet {
		s.sysctl(sysctl.IPv4(want.Name, "route_localnet"), "1")
	}
}

func createBridge(b model.Bridge) (err error) {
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
func Retire(old model.Bridge, keep *model.Bridge) error {
	link, err := rtnl.Host.LinkNamed(old.Name)
	if link == nil || (keep != nil && !Ours(link)) {
		return err
	}
	if keep == nil {
		links, err := rtnl.Host.Links()
		ports := slices.DeleteFunc(links, func(l model.Link) bool { return l.Master != link.Index })
		switch {
		case err != nil || slices.ContainsFunc(ports, func(l model.Link) bool { return l.Kind == "veth" }):
			return err
		case Ours(link) && len(ports) == 0:
			return rtnl.Host.DeleteLink(link.Index)
		case old.Localnet: // its guard is about to go
			return sysctl.IPv4(old.Name, "route_localnet").Set("0")
		}
		return nil
	}
	have, err := rtnl.Host.UsableAddrs(link.Index)
	for _, gateway := range old.Gateways {
		if slices.Contains(have, gateway) && !slices.Contains(keep.Gateways, gateway) {
			err = errors.Join(err, netlink.AddrDel(rtnl.Device(link.Index), &netlink.Addr{IPNet: model.IPNet(gateway)}))
		}
	}
	return err
}
