package clusteripam

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
)

// unassign takes addrs off a container's macvlan or ipvlan interface. Those two
// plugins free the lease before they remove the link, which leaves another node a
// moment in which to take an address that still answers here.
func unassign(netnsPath, ifName string, addrs []netip.Addr) error {
	netns, err := ns.GetNS(netnsPath)
	if err != nil {
		return nil // a DEL often comes without a namespace
	}
	defer netns.Close()
	return netns.Do(func(ns.NetNS) error {
		link, err := netlinksafe.LinkByName(ifName)
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			return nil
		}
		if err != nil || (link.Type() != "macvlan" && link.Type() != "ipvlan") {
			return err
		}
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
