package driver

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// bridge returns the bridge, which the ADD's first transaction has made.
func (p *bridgePort) bridge() (*model.Link, error) {
	bridge, err := rtnl.Host.LinkNamed(p.Bridge)
	if bridge == nil && err == nil {
		err = fmt.Errorf("%s: %w", p.Bridge, ErrNoBridge)
	}
	return bridge, err
}

// prepareBridge makes the settings that the transaction leaves alone on a bridge that
// exists already, or that is someone else's.
func (p *bridgePort) prepareBridge(bridge *model.Link) error {
	if !hostnet.Ours(bridge) {
		_ = sysctl.IPv6(bridge.Name, "accept_ra").Set("0") // without IPv6 there is no such setting
	}
	if p.Promisc {
		return netlink.SetPromiscOn(rtnl.Device(bridge.Index))
	}
	return nil
}

// becomeGateway gives the bridge the gateways of the leased ranges, IPv4 first.
// bridge is as it was before it had the new port.
func (p *bridgePort) becomeGateway(bridge *model.Link, grants []ipam.Grant) error {
	for _, family := range model.Families {
		for _, grant := range grants {
			if model.FamilyOf(grant.Addr) != family {
				continue
			}
			if err := p.ensureGateway(bridge, netip.PrefixFrom(grant.Range.Gateway, grant.Range.Subnet.Bits())); err != nil {
				return err
			}
		}
	}
	// Containers remember the gateway's MAC, which would otherwise follow the ports'.
	if mac, _ := net.ParseMAC(bridge.MAC); mac != nil && !hostnet.Ours(bridge) {
		return netlink.LinkSetHardwareAddr(rtnl.Device(bridge.Index), mac)
	}
	return nil
}

// ensureGateway gives the bridge an address. As under the stock plugin, an address that the bridge
// lists before it is in the way if both are IPv4, or if their IPv6 subnets overlap.
func (p *bridgePort) ensureGateway(bridge *model.Link, gateway netip.Prefix) error {
	have, err := rtnl.Host.UsableAddrs(bridge.Index)
	if err != nil {
		return err
	}
	for _, other := range have {
		inTheWay := (other.Addr().Is4() && gateway.Addr().Is4()) || other.Overlaps(gateway)
		switch {
		case other == gateway:
			return nil
		case inTheWay && !p.ForceAddress:
			return config.Faultf("ipam", "bridge %s already has the address %s, and the gateway is %s", bridge.Name, other, gateway).
				Fixf(`choose another bridge, or set "forceAddress": true to replace that address`)
		case inTheWay:
			err := netlink.AddrDel(rtnl.Device(bridge.Index), &netlink.Addr{IPNet: model.IPNet(other)})
			if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
				return fmt.Errorf("remove %s from %s: %w", other, bridge.Name, err)
			}
		}
	}
	err = netlink.AddrAdd(rtnl.Device(bridge.Index), &netlink.Addr{IPNet: model.IPNet(gateway)})
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("give %s the address %s: %w", bridge.Name, gateway, err)
	}
	return nil
}
