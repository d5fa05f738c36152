package neighbour

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// The types of neighbour discovery's messages.
const (
	typeSolicitation  = 135
	typeAdvertisement = 136
)

// Offsets in an Ethernet frame.
const (
	sourceMACAt  = 6
	etherTypeAt  = 12
	payloadAt    = 14
	arpSenderAt  = payloadAt + 14
	nextHeaderAt = payloadAt + 6
	icmpTypeAt   = payloadAt + 40
	ndTargetAt   = icmpTypeAt + 8
)

// Announcement returns an Ethernet frame which says that a router's addr is at mac. It is the
// announcement of RFC 5227, or the unsolicited advertisement of RFC 4861.
func Announcement(mac net.HardwareAddr, addr netip.Addr) []byte {
	if addr.Is4() {
		return arpRequest(mac, addr, addr)
	}
	const router, override, targetMACOption = 0x80, 0x20, 2
	header := []byte{typeAdvertisement, 0, 0, 0, router | override, 0, 0, 0}
	message := slices.Concat(header, addr.AsSlice(), macOption(targetMACOption, mac))
	return multicastICMP(mac, addr, netip.IPv6LinkLocalAllNodes(), message)
}

// question returns an Ethernet frame that asks who has addr. No neighbour can learn anything about
// addr from it.
//
// For IPv4 it is the probe of RFC 5227, which has no sender's address. For IPv6 it is an ordinary
// solicitation from the link-local address that mac stands for. One without a source would make a
// container that is just starting with addr give it up for good.
func question(mac net.HardwareAddr, addr netip.Addr) []byte {
	if addr.Is4() {
		return arpRequest(mac, netip.IPv4Unspecified(), addr)
	}
	const sourceMACOption, universalBit = 1, 2
	ip := addr.As16()
	source := netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ universalBit, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
	solicitedNodes := netip.AddrFrom16([16]byte{0xff, 0x02, 11: 1, 0xff, ip[13], ip[14], ip[15]})
	message := slices.Concat([]byte{typeSolicitation, 0, 0, 0, 0, 0, 0, 0}, ip[:], macOption(sourceMACOption, mac))
	return multicastICMP(mac, source, solicitedNodes, message)
}

// claims reports whether the sender of an ARP packet, or of a neighbour advertisement, says that it has addr.
func claims(frame []byte, addr netip.Addr) bool {
	etherType, at := unix.ETH_P_IPV6, ndTargetAt
	if addr.Is4() {
		etherType, at = unix.ETH_P_ARP, arpSenderAt
	}
	ip := addr.AsSlice()
	if len(frame) < at+len(ip) {
		return false
	}
	return int(binary.BigEndian.Uint16(frame[etherTypeAt:])) == etherType && slices.Equal(frame[at:at+len(ip)], ip)
}

func arpRequest(mac net.HardwareAddr, sender, target netip.Addr) []byte {
	const request = 1
	broadcast := slices.Repeat([]byte{0xff}, len(mac))
	unknown := make([]byte, len(mac))
	ethernet := slices.Concat(broadcast, mac, be16(unix.ETH_P_ARP))
	header := slices.Concat(be16(unix.ARPHRD_ETHER), be16(unix.ETH_P_IP), []byte{byte(len(mac)), net.IPv4len}, be16(request))
	return slices.Concat(ethernet, header, mac, sender.AsSlice(), unknown, target.AsSlice())
}

func macOption(kind byte, mac net.HardwareAddr) []byte {
	const length = 1 // in units of eight bytes
	return slices.Concat([]byte{kind, length}, mac)
}

// multicastICMP fills in the checksum of an ICMPv6 message, and returns a frame that takes it to a group.
func multicastICMP(mac net.HardwareAddr, source, group netip.Addr, message []byte) []byte {
	const version, hopLimit, checksumAt = 6 << 4, 255, 2
	ends := slices.Concat(source.AsSlice(), group.AsSlice())
	length := be16(uint16(len(message)))
	copy(message[checksumAt:], checksum(slices.Concat(ends, length, be16(unix.IPPROTO_ICMPV6), message)))

	groupMAC := slices.Concat([]byte{0x33, 0x33}, group.AsSlice()[12:])
	ethernet := slices.Concat(groupMAC, mac, be16(unix.ETH_P_IPV6))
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
