package rtnl

import (
	"net"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Veth describes a pair whose one end is up and on the host.
type Veth struct {
	Name, PeerName string
	// Master is the bridge of which that end is a port, or 0.
	Master int
	MTU    int
	// PeerMAC is nil for a random one.
	PeerMAC net.HardwareAddr
}

// AddVeth makes the pair in one request, with the peer in the namespace open at fd. The
// netlink library would join the bridge in a second one. As under the stock plugin,
// only the peer has a queue length.
func AddVeth(v Veth, fd int) error {
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.ZeroTerminated("veth"))
	peer := info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(nl.VETH_INFO_PEER, nil)
	nl.NewIfInfomsgChild(peer, unix.AF_UNSPEC)
	peer.AddChild(nameAttr(v.PeerName))
	peer.AddChild(numberAttr(unix.IFLA_MTU, v.MTU))
	peer.AddChild(numberAttr(unix.IFLA_NET_NS_FD, fd))
	if v.PeerMAC != nil {
		peer.AddRtAttr(unix.IFLA_ADDRESS, v.PeerMAC)
	}
	_, err := Request(unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK, upHeader(0),
		nameAttr(v.Name), numberAttr(unix.IFLA_MTU, v.MTU),
		numberAttr(unix.IFLA_MASTER, v.Master), numberAttr(unix.IFLA_TXQLEN, 0), info)
	return err
}
