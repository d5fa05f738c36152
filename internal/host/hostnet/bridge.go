package hostnet

import (
	"crypto/sha256"
	"fmt"
	"net"
	"sync"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// thisBoot identifies the boot and the host's network namespace.
var thisBoot = sync.OnceValue(func() string {
	id, _ := files.ReadRaw("/proc/sys/kernel/random/boot_id")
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

func (s *pass) bridge(want model.Bridge) {
	link := s.ensure("bridge", want.Name, func() error { return createBridge(want) })
	if link == nil {
		return
	}
	settings := rtnl.SettingsOf(link.Index)
	if Ours(link) {
		ipv6 := anyIPv6(want.Gateways)
		lacksIPv6 := ipv6 && !settings.IPv6
		if !settings.QuietIPv6 || lacksIPv6 {
			s.quietIPv6(link, ipv6)
		}
		s.mtu(link, want.MTU)
	} else if want.MAC == StableMAC(want.Name) {
		s.replaced[want.Name] = want
	}
	s.up(link)
	s.assign(link, want.Gateways)
	if want.Localnet && !settings.RouteLocalnet {
		s.sysctl(localnet(want.Name), "1")
	}
}

func (s *pass) mtu(link *model.Link, want int) {
	if link.MTU != want {
		what := fmt.Sprintf("%s has MTU %d, not %d", link.Name, link.MTU, want)
		s.change(model.LinkDrift, what, func() error { return netlink.LinkSetMTU(rtnl.Device(link.Index), want) })
	}
}

// filter brings the traffic between a bridge's ports to the host's forward chains.
func (s *pass) filter(bridge string) {
	if sysctl.BridgeNetfilter.State() != sysctl.Present {
		s.fail("bridge "+bridge, fmt.Errorf("filtering its traffic needs the kernel module br_netfilter, "+
			"which is not loaded; run `%s init`", config.PluginName))
	}
	if rtnl.CallsNetfilter(bridge) {
		return
	}
	if index := s.index(bridge); index != 0 {
		what := bridge + " has nf_call_iptables, nf_call_ip6tables or no_linklocal_learn off"
		s.change(model.SysctlDrift, what, func() error { return rtnl.SetCallsNetfilter(index, true) })
	}
}

// restoreMAC gives a bridge of ours that someone has made anew the MAC that its
// containers know, and with it the settings of a bridge of ours. The stock plugin makes
// it anew if it is deleted during an ADD.
func (s *pass) restoreMAC(name string) error {
	want, replaced := s.replaced[name]
	if !replaced {
		return nil
	}
	delete(s.replaced, name)
	mac, _ := net.ParseMAC(StableMAC(name))
	if err := netlink.LinkSetHardwareAddr(rtnl.Device(s.index(name)), mac); err != nil {
		return err
	}
	s.bridge(want)
	return nil
}

func createBridge(b model.Bridge) error {
	mac, err := net.ParseMAC(b.MAC)
	if err != nil {
		return err
	}
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}
	bridge.Name = b.Name
	// A bridge without a MAC of its own borrows its ports', which come and go.
	bridge.HardwareAddr = mac
	if b.VLANFiltering {
		bridge.VlanFiltering = &b.VLANFiltering
	}
	if err := netlink.LinkAdd(bridge); err != nil {
		return err
	}
	// An MTU given at creation would last only until the last port leaves.
	if err := netlink.LinkSetMTU(bridge, b.MTU); err != nil {
		return err
	}
	if b.Promisc {
		return netlink.SetPromiscOn(bridge)
	}
	return nil
}
