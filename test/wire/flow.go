package wire

import (
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/test/lab"
)

// Flow is the client's end of a TCP connection or a UDP flow that stays open. The server's end
// is the Reply of an Arrival. What the server sends arrives at the client's station.
type Flow struct {
	// Send sends a message to the server.
	Send  func(Number)
	Close func()
	// Port is the client's.
	Port int
}

// flowsOpened gives each flow a source port of its own, below those of the bursts.
var flowsOpened atomic.Uint32

// Open connects. For UDP that sends nothing yet.
func Open(r Route, timeout time.Duration) (*Flow, error) {
	s := r.From
	if r.ListeningPort != 0 {
		send := func(n Number) { writeTo(s.datagrams[r.ListeningPort], net.UDPAddrFromAddrPort(r.To), n) }
		return &Flow{Send: send, Close: func() {}, Port: r.ListeningPort}, nil
	}
	conn, err := r.dial(timeout)
	if err != nil {
		return nil, err
	}
	if stream, ok := conn.(*net.TCPConn); ok {
		go s.receiveStream(stream)
	} else {
		go s.receiveReplies(conn)
	}
	return &Flow{Send: func(n Number) { write(conn, n) }, Close: func() { _ = conn.Close() }, Port: localPort(conn)}, nil
}

func (r Route) dial(timeout time.Duration) (conn net.Conn, err error) {
	const firstPort, ports = 10000, 20000
	source := netip.AddrPortFrom(r.Source, uint16(firstPort+flowsOpened.Add(1)%ports))
	dialer := net.Dialer{Timeout: timeout, LocalAddr: net.TCPAddrFromAddrPort(source)}
	if r.Protocol == lab.UDP {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(source)
	}
	err = r.From.netns.Do(func() (err error) {
		conn, err = dialer.DialContext(r.From.open, string(r.Protocol), r.To.String())
		return err
	})
	return conn, err
}

// receiveReplies reads a connected UDP socket. An ICMP error fails one read, and does not end the flow.
func (s *Station) receiveReplies(conn net.Conn) {
	defer s.own(conn)()
	data := make([]byte, messageSize)
	for {
		_, err := conn.Read(data)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			s.note(data, conn, conn.RemoteAddr(), func(n Number) { write(conn, n) })
		}
	}
}
