package clusteripam

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/linux/sysctl"
)

// onLink runs f in a container's namespace, if that has the interface.
func onLink(path, ifName string, f func(netlink.Link) error) error {
	netns, err := ns.GetNS(path)
	if err != nil {
		return nil // a DEL often comes without a namespace
	}
	defer netns.Close()
	return netns.Do(func(ns.NetNS) error {
		link, err := netlinksafe.LinkByName(ifName)
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			return nil
		}
		if err != nil {
			return err
		}
		return f(link)
	})
}

// onSublink is onLink for a call's interface, if that is a macvlan or an ipvlan.
func onSublink(call *skel.CmdArgs, f func(netlink.Link) error) error {
	return onLink(call.Netns, call.IfName, func(link netlink.Link) error {
		if link.Type() != "macvlan" && link.Type() != "ipvlan" {
			return nil
		}
		return f(link)
	})
}

// removeInterface deletes the interface that has a claim's addresses, as its DEL would.
func removeInterface(claim *pool.Claim) error {
	return onLink(claim.Netns, claim.Holder.IfName, func(link netlink.Link) error {
		assigned, err := netlinksafe.AddrList(link, netlink.FAMILY_ALL)
		claimed := func(addr netlink.Addr) bool { return slices.Contains(claim.Addrs, addrOf(addr.IP)) }
		if !slices.ContainsFunc(assigned, claimed) {
			return err
		}
		return netlink.LinkDel(link)
	})
}

// advertise makes the interface tell its neighbours the IPv6 addresses that it is
// about to get. Older stock plugins see to that for IPv4 only.
func advertise(call *skel.CmdArgs) error {
	return onSublink(call, func(netlink.Link) error { return sysctl.IPv6(call.IfName, "ndisc_notify").Set("1") })
}

// unassign takes addrs off the interface. macvlan and ipvlan free the lease before
// they remove the link, which leaves another node a moment in which to take an
// address that still answers here.
func unassign(call *skel.CmdArgs, addrs []netip.Addr) error {
	return onSublink(call, func(link netlink.Link) error {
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
