package hostnet

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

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
	for _, addr := range addrs {
		frame := announcement(mac, addr.Addr())
		for _, port := range ports {
			if leadsToContainer(port) {
				// A container that is down or gone has no entry to correct.
				_ = unix.Sendto(socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: port.Index})
			}
		}
	}
	return nil
}

// announcement returns an Ethernet frame which says that addr is at mac.
func announcement(mac net.HardwareAddr, addr netip.Addr) []byte {
	if addr.Is4() {
		return gratuitousARP(mac, addr.AsSlice())
	}
	return neighbourAdvertisement(mac, addr.AsSlice())
}

// gratuitousARP returns a frame with the announcement of RFC 5227.
func gratuitousARP(mac net.HardwareAddr, ip []byte) []byte {
	const request = 1
	broadcast := slices.Repeat([]byte{0xff}, len(mac))
	unknown := make([]byte, len(mac))
	ethernet := slices.Concat(broadcast, mac, be16(unix.ETH_P_ARP))
	header := slices.Concat(be16(unix.ARPHRD_ETHER), be16(unix.ETH_P_IP), []byte{byte(len(mac)), byte(len(ip))}, be16(request))
	return slices.Concat(ethernet, header, mac, ip, unknown, ip)
}

// neighbourAdvertisement returns a frame with the unsolicited advertisement of RFC 4861.
func neighbourAdvertisement(mac net.HardwareAddr, ip []byte) []byte {
	const (
		version, hopLimit          = 6 << 4, 255
		advertisement, checksumAt  = 136, 2
		router, override           = 0x80, 0x20
		targetMACOption, optionLen = 2, 1
	)
	ends := slices.Concat(ip, netip.IPv6LinkLocalAllNodes().AsSlice())
	message := slices.Concat([]byte{advertisement, 0, 0, 0, router | override, 0, 0, 0}, ip, []byte{targetMACOption, optionLen}, mac)
	length := be16(uint16(len(message)))
	copy(message[checksumAt:], checksum(slices.Concat(ends, length, be16(unix.IPPROTO_ICMPV6), message)))

	allNodesMAC := []byte{0x33, 0x33, 0, 0, 0, 1}
	ethernet := slices.Concat(allNodesMAC, mac, be16(unix.ETH_P_IPV6))
	header := slices.Concat([]byte{version, 0, 0, 0}, length, []byte{unix.IPPROTO_ICMPV6, hopLimit}, ends)
	return slices.Concat(ethernet, header, message)
}

func be16(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }

// checksum is the Internet checksum (RFC 1071) of an even number of bytes.
func checksum(data []byte) []byte {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
		sum = sum&0xffff + sum>>16
	}
	return be16(^uint16(sum))
}
