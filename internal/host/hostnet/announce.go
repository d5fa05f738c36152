package hostnet

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/neighbour"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// announceBridge tells the containers on a bridge the MAC of its addresses. If the MAC
// has changed, they would otherwise send to the old one until their neighbour entries
// expire, which takes up to a minute.
//
// The frames go straight to each port. The kernel's own announcement would go to the
// bridge's other ports too, and is lost while a new bridge waits for its carrier.
func announceBridge(index int) error {
	bridge, err := rtnl.Host.LinkAt(index)
	if bridge == nil {
		return err
	}
	mac, macErr := net.ParseMAC(bridge.MAC)
	addrs, addrsErr := rtnl.Host.UsableAddrs(index)
	ports, portsErr := rtnl.Host.Ports(index)
	if err := errors.Join(macErr, addrsErr, portsErr); err != nil {
		return err
	}
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	// A guard on a port would drop the frames, since no rule has seen them.
	if err := unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1); err != nil {
		return err
	}
	for _, addr := range addrs {
		frame := neighbour.Announcement(mac, addr.Addr())
		for _, port := range ports {
			if leadsToContainer(port) {
				// A container that is down or gone has no entry to correct.
				_ = unix.Sendto(socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: port.Index})
			}
		}
	}
	return nil
}
