package driver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// connectToBridge makes the pair as the stock bridge plugin does, and returns the result's interfaces.
func (v *builtinVeth) connectToBridge(ctx context.Context, grants []ipam.Grant, routes []*types.Route) ([]*current.Interface, error) {
	bridge, err := v.bridge()
	if err != nil {
		return nil, err
	}
	if err := v.prepareBridge(bridge); err != nil {
		return nil, err
	}
	inner, outer, err := v.addPort(ctx, bridge, grants, routes)
	// The bridge is read again for two reasons. If it is gone, that explains any error. And if it
	// has no MAC of its own, it may have taken that of the new port.
	bridge, bridgeErr := v.bridge()
	err = errors.Join(bridgeErr, err)
	if err != nil {
		return nil, err
	}
	return append([]*current.Interface{{Name: bridge.Name, Mac: bridge.MAC}}, v.describe(outer, inner)...), nil
}

// addPort returns both ends of a new veth pair that is ready for traffic.
func (v *builtinVeth) addPort(
	ctx context.Context, bridge *model.Link, grants []ipam.Grant, routes []*types.Route,
) (inner, outer *model.Link, err error) {
	inner, _, err = v.createPair(bridge.Index)
	if errors.Is(err, unix.EXFULL) {
		return nil, nil, fmt.Errorf("bridge %s has all the 1,023 ports that Linux allows; put further containers on another", v.Bridge)
	}
	if err != nil {
		return nil, nil, err
	}
	if v.Hairpin || v.Isolated {
		if err := rtnl.SetBridgePort(inner.Parent, v.Hairpin, v.Isolated); err != nil {
			return nil, nil, err
		}
	}
	if err := v.configure(inner, grants, routes); err != nil {
		return nil, nil, err
	}
	if v.Gateway {
		if err := v.becomeGateway(bridge, grants); err != nil {
			return nil, nil, err
		}
	}
	outer, err = awaitRunning(ctx, inner.Parent)
	return inner, outer, err
}

// bridge returns the bridge, which the ADD's first transaction has made.
func (v *builtinVeth) bridge() (*model.Link, error) {
	bridge, err := rtnl.Host.LinkNamed(v.Bridge)
	if bridge == nil && err == nil {
		err = fmt.Errorf("%s: %w", v.Bridge, ErrNoBridge)
	}
	return bridge, err
}

// prepareBridge makes the settings that the transaction leaves alone on a bridge that
// exists already, or that is someone else's.
func (v *builtinVeth) prepareBridge(bridge *model.Link) error {
	if !hostnet.Ours(bridge) {
		_ = sysctl.IPv6(bridge.Name, "accept_ra").Set("0") // without IPv6 there is no such setting
	}
	if v.Promisc {
		return netlink.SetPromiscOn(rtnl.Device(bridge.Index))
	}
	return nil
}

// becomeGateway gives the bridge the gateways of the leased ranges, IPv4 first.
// bridge is as it was before it had the new port.
func (v *builtinVeth) becomeGateway(bridge *model.Link, grants []ipam.Grant) error {
	for _, family := range model.Families {
		for _, grant := range grants {
			if model.FamilyOf(grant.Addr) != family {
				continue
			}
			if err := v.ensureGateway(bridge, netip.PrefixFrom(grant.Range.Gateway, grant.Range.Subnet.Bits())); err != nil {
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
func (v *builtinVeth) ensureGateway(bridge *model.Link, gateway netip.Prefix) error {
	have, err := rtnl.Host.UsableAddrs(bridge.Index)
	if err != nil {
		return err
	}
	for _, other := range have {
		inTheWay := (other.Addr().Is4() && gateway.Addr().Is4()) || other.Overlaps(gateway)
		switch {
		case other == gateway:
			return nil
		case inTheWay && !v.ForceAddress:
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
