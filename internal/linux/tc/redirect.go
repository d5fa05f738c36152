package tc

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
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
//
// Nothing but the kernel knows the redirect, so a process that died halfway would lose it for good. The
// steps therefore go in one system call. They need no module that the old qdisc and filter did not.
func moveToClsact(index int, redirect *netlink.U32) error {
	const create, secondPriority = unix.NLM_F_CREATE | unix.NLM_F_EXCL, 2
	options, err := redirectOptions(redirect)
	if err != nil {
		return fmt.Errorf("copy a shaper's tc filter: %w", err)
	}
	socket, err := nlsock.Open(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer socket.Close()

	place := filter{direction: ingress, priority: secondPriority}.header(index)
	err = socket.ChangeAll(
		nlsock.Change{Kind: unix.RTM_DELQDISC, Parts: []nlsock.Part{qdiscHeader(index)}},
		nlsock.Change{Kind: unix.RTM_NEWQDISC, Flags: create, Parts: []nlsock.Part{qdiscHeader(index), kindAttr(clsact)}},
		nlsock.Change{Kind: unix.RTM_NEWTFILTER, Flags: create, Parts: []nlsock.Part{place, kindAttr("u32"), options}},
	)
	if err != nil {
		return fmt.Errorf("move a shaper's tc filter to a clsact qdisc: %w", err)
	}
	return nil
}

// redirectOptions returns those of a u32 filter that has the redirect's actions for every frame.
func redirectOptions(redirect *netlink.U32) (*nl.RtAttr, error) {
	everyFrame := nl.TcU32Sel{Flags: nl.TC_U32_TERMINAL, Nkeys: 1, Keys: []nl.TcU32Key{{}}}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_U32_SEL, everyFrame.Serialize())
	if redirect.ClassId != 0 {
		options.AddRtAttr(nl.TCA_U32_CLASSID, nl.Uint32Attr(redirect.ClassId))
	}
	return options, netlink.EncodeActions(options.AddRtAttr(nl.TCA_U32_ACT, nil), redirect.Actions)
}
