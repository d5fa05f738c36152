package probe

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// family is what differs between ICMP and ICMPv6.
type family struct {
	network        string
	request, reply icmp.Type
	headerSize     int
	// The socket options that forbid fragments, and that give the route's MTU.
	level, discover, mtu int
}

var (
	family4 = family{"ip4:1", ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply, ipv4.HeaderLen, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_MTU}
	family6 = family{"ip6:58", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply, ipv6.HeaderLen, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_MTU}
)

const echoHeaderSize = 8

// ping repeats an echo request until the reply comes or ctx ends.
func ping(ctx context.Context, p Probe) Outcome {
	f := family6
	if p.To.Addr().Is4() {
		f = family4
	}
	var conn *net.IPConn
	var dialErr error
	open := func() error {
		conn, dialErr = net.DialIP(f.network, nil, &net.IPAddr{IP: p.To.Addr().AsSlice()})
		return nil
	}
	if p.From == nil {
		_ = open()
	} else if err := p.From.Do(open); err != nil {
		return Outcome{Err: err}
	}
	if syscall, ok := errors.AsType[*os.SyscallError](dialErr); ok && syscall.Syscall == "socket" {
		return Outcome{Err: dialErr}
	} else if dialErr != nil {
		return failure(dialErr)
	}
	defer conn.Close()

	size := f.headerSize + echoHeaderSize
	if p.Kind == FullPing {
		var err error
		if size, err = f.fullSize(conn); err != nil {
			return Outcome{Err: err}
		}
	}
	outcome := Outcome{Result: Answered}
	if err := f.exchange(ctx, conn, size); err != nil {
		outcome = failure(err)
	}
	outcome.Size = size
	return outcome
}

// fullSize returns the largest packet that the socket's route takes, and keeps the
// kernel from fragmenting it.
func (f family) fullSize(conn *net.IPConn) (size int, err error) {
	const largest = 65535
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		if err = unix.SetsockoptInt(int(fd), f.level, f.discover, unix.IP_PMTUDISC_DO); err == nil { // IPv6's value is the same
			size, err = unix.GetsockoptInt(int(fd), f.level, f.mtu)
		}
	})
	return min(size, largest), errors.Join(controlErr, err)
}

func (f family) exchange(ctx context.Context, conn *net.IPConn, size int) error {
	const interval = Patience / 4
	id := rand.N(1 << 16) //nolint:gosec // it only tells our replies from others
	// The kernel fills in ICMPv6's checksum.
	request, err := (&icmp.Message{Type: f.request, Body: &icmp.Echo{ID: id, Data: make([]byte, size-f.headerSize-echoHeaderSize)}}).Marshal(nil)
	if err != nil {
		return err
	}
	reply := make([]byte, size)
	for ctx.Err() == nil {
		if _, err := conn.Write(request); err != nil {
			return err
		}
		err := conn.SetReadDeadline(time.Now().Add(interval))
		for err == nil {
			var n int
			if n, _, err = conn.ReadFromIP(reply); err == nil && f.answers(reply[:n], id, len(request)) {
				return nil
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
	return os.ErrDeadlineExceeded
}

// answers reports whether a message is the reply to our request. A raw socket gets
// every ICMP message from its peer.
func (f family) answers(data []byte, id, size int) bool {
	message, err := icmp.ParseMessage(f.reply.Protocol(), data)
	if err != nil || message.Type != f.reply || len(data) != size {
		return false
	}
	echo, ok := message.Body.(*icmp.Echo)
	return ok && echo.ID == id
}
