package clusteripam

import (
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/sysctl"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
)

// onLink runs f in the container's namespace, if its interface is a macvlan or an ipvlan.
func onLink(call *skel.CmdArgs, f func(netlink.Link) error) error {
	netns, err := ns.GetNS(call.Netns)
	if err != nil {
		return nil // a DEL often comes without a namespace
	}
	defer netns.Close()
	return netns.Do(func(ns.NetNS) error {
		link, err := netlinksafe.LinkByName(call.IfName)
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			return nil
		}
		if err != nil || (link.Type() != "macvlan" && link.Type() != "ipvlan") {
			return err
		}
		return f(link)
	})
}

// advertise makes the interface tell its neighbours the IPv6 addresses that it is
// about to get. Older stock plugins see to that for IPv4 only.
func advertise(call *skel.CmdArgs) error {
	return onLink(call, func(netlink.Link) error { return sysctl.IPv6(call.IfName, "ndisc_notify").Set("1") })
}

// unassign takes addrs off the interface. macvlan and ipvlan free the lease before
// they remove the link, which leaves another node a moment in which to take an
// address that still answers here.
func unassign(call *skel.CmdArgs, addrs []netip.Addr) error {
	return onLink(call, func(link netlink.Link) error {
		assigned, err := netlinksafe.AddrList(link, netlink.FAMILY_ALL)
		// Backwards, since a primary address takes its secondaries with it.
		for _, addr := range slices.Backward(assigned) {
			if slices.Contains(addrs, addrOf(addr.IP)) {
				err = errors.Join(err, netlink.AddrDel(link, &addr))
			}
		}
		return err
	})
}
