package tc

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
)

// A shaper, such as CNI's bandwidth plugin, limits what a link receives with an ingress qdisc whose
// one filter redirects every frame to a queue. That qdisc has no place for a filter on what the link
// sends, and the redirect takes the first priority. So the redirect moves to a clsact qdisc, where it
// works as before, behind our filters.

// soleRedirect returns the filter of a link's ingress qdisc, if it has only one and that
// redirects every frame. Otherwise it returns nil.
func soleRedirect(index int) (*netlink.U32, error) {
	filters, err := netlink.FilterList(rtnl.Device(index), uint32(ingress))
	if err != nil {
		return nil, fmt.Errorf("read tc filters: %w", err)
	}
	if len(filters) != 1 {
		return nil, nil
	}
	redirect, isU32 := filters[0].(*netlink.U32)
	takesEveryFrame := isU32 && redirect.Protocol == unix.ETH_P_ALL && matchesAll(redirect.Sel)
	if !takesEveryFrame || redirect.RedirIndex == 0 {
		return nil, nil
	}
	return redirect, nil
}

func matchesAll(selector *netlink.TcU32Sel) bool {
	return selector != nil && len(selector.Keys) == 1 && selector.Keys[0].Mask == 0
}

// moveToClsact replaces a link's ingress qdisc, and gives the new one the redirect, at the second
// priority. Frames pass unshaped for a moment, and none is lost.
func moveToClsact(index int, redirect *netlink.U32) error {
	if err := deleteQdisc(index); err != nil {
		return err
	}
	if _, err := addClsact(index); err != nil {
		return err
	}
	place := netlink.FilterAttrs{LinkIndex: index, Parent: uint32(ingress), Priority: 2, Protocol: unix.ETH_P_ALL}
	if err := netlink.FilterAdd(&netlink.U32{FilterAttrs: place, ClassId: redirect.ClassId, Actions: redirect.Actions}); err != nil {
		return fmt.Errorf("put a shaper's tc filter back: %w", err)
	}
	return nil
}
