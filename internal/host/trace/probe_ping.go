package trace

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"golang.org/x/sys/unix"
)

// icmpVersion is what differs between ICMP and ICMPv6.
type icmpVersion struct {
	protocol       int
	request, reply byte
	headerSize     int
	// The socket options that forbid fragments, and that give the route's MTU.
	level, discover, mtu int
}

func (a *attempt) icmp() icmpVersion {
	if a.To.Addr().Is4() {
		return icmpVersion{unix.IPPROTO_ICMP, 8, 0, 20, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_MTU}
	}
	return icmpVersion{unix.IPPROTO_ICMPV6, 128, 129, 40, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_MTU}
}

// An echo message has its type, a code, a checksum, and two numbers that the reply repeats.
const (
	checksumAt, numbersAt = 2, 4
	echoSize              = 8
	largestPacket         = 65535
)

// startPing makes the request for a connected socket, and sends it.
func (a *attempt) startPing() {
	f := a.icmp()
	a.Size = f.headerSize + echoSize
	if a.Kind == FullPing {
		forbidErr := unix.SetsockoptInt(a.socket, f.level, f.discover, unix.IP_PMTUDISC_DO) // IPv6 uses the same value.
		mtu, err := unix.GetsockoptInt(a.socket, f.level, f.mtu)
		if err := errors.Join(forbidErr, err); err != nil {
			a.Err = fmt.Errorf("find the route's MTU: %w", err)
			return
		}
		a.Size = min(mtu, cmp.Or(a.Limit, largestPacket))
	}
	// The rest is zeros, so only the type and one number count in the checksum, and their
	// sum has no carry. The kernel replaces ICMPv6's.
	id := rand.N[uint16](1 << 14) // It tells the replies to this request from others.
	a.echo = make([]byte, a.Size-f.headerSize)
	a.echo[0] = f.request
	binary.BigEndian.PutUint16(a.echo[checksumAt:], ^(uint16(f.request)<<8 + id))
	binary.BigEndian.PutUint16(a.echo[numbersAt:], id)
	a.sendPing()
}

func (a *attempt) sendPing() {
	_, err := unix.Write(a.socket, a.echo)
	// A full queue counts as a lost packet, and the ping is repeated.
	queueFull := errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ENOBUFS)
	if err != nil && !queueFull {
		a.fail(err)
	}
}

// readReplies looks for the reply to this attempt's request. A raw socket gets every ICMP message
// from its peer, and in IPv4 with the IP header.
func (a *attempt) readReplies() {
	const longestHeader, most = 60, 1000
	buffer := make([]byte, longestHeader+len(a.echo))
	for range most {
		n, err := unix.Read(a.socket, buffer)
		if err != nil {
			if !errors.Is(err, unix.EAGAIN) {
				a.fail(err)
			}
			return
		}
		message := buffer[:n]
		if a.To.Addr().Is4() {
			message = message[min(n, 4*int(buffer[0]&0x0f)):]
		}
		if len(message) == len(a.echo) && message[0] == a.icmp().reply && bytes.Equal(message[numbersAt:], a.echo[numbersAt:]) {
			a.Result = Answered
			return
		}
	}
}
