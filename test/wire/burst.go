package wire

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// Route is how a client connects.
type Route struct {
	From     *Station
	Protocol lab.Protocol
	To       netip.AddrPort
	// Source, if valid, is the address that the client binds.
	Source netip.Addr
	// ListeningPort, if not 0, has the client send UDP from the socket with which it listens there.
	ListeningPort int
}

// Probe is a message that takes a route.
type Probe struct {
	Route
	Number Number
}

// Burst holds the TCP connections of probes that were sent together. Its sockets never block.
type Burst struct {
	sockets []int
	// connecting has the message of each socket that could not send it yet.
	connecting map[int]Number
}

// Fire sends the probes. It returns an error only if it cannot make a socket.
func Fire(probes []Probe) (*Burst, error) {
	b := &Burst{connecting: map[int]Number{}}
	byStation := map[*Station][]Probe{}
	for _, p := range probes {
		byStation[p.From] = append(byStation[p.From], p)
	}
	var failures error
	for s, own := range byStation {
		failures = errors.Join(failures, s.netns.Do(func() error { return b.send(own) }))
	}
	b.Push()
	return b, failures
}

// Push sends the messages whose connections have come about since its last call.
func (b *Burst) Push() {
	for socket, number := range b.connecting {
		err := unix.Send(socket, number.bytes(), unix.MSG_NOSIGNAL)
		if !errors.Is(err, unix.EAGAIN) {
			delete(b.connecting, socket)
		}
	}
}

// Close resets the connections. A server can still read what has reached it.
func (b *Burst) Close() {
	b.Push()
	for _, socket := range b.sockets {
		_ = unix.SetsockoptLinger(socket, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		_ = unix.Close(socket)
	}
}

// send runs in the namespace of the probes' station. It ignores the errors of a closed path.
func (b *Burst) send(probes []Probe) error {
	for _, p := range probes {
		if p.ListeningPort != 0 {
			writeTo(p.From.datagrams[p.ListeningPort], net.UDPAddrFromAddrPort(p.To), p.Number)
			continue
		}
		socket, err := p.socket()
		if err != nil {
			return fmt.Errorf("make a socket in %s: %w", p.From.netns.Name, err)
		}
		if p.Protocol == lab.UDP {
			_ = unix.Sendto(socket, p.Number.bytes(), 0, sockaddr(p.To))
			_ = unix.Close(socket)
			continue
		}
		_ = unix.Connect(socket, sockaddr(p.To))
		b.sockets = append(b.sockets, socket)
		b.connecting[socket] = p.Number
	}
	return nil
}

// socket returns one that is bound to the station's next source port. The kernel's random choice
// would now and then repeat a connection that is still tracked.
func (r Route) socket() (int, error) {
	const firstPort, ports, tries = 32768, 28000, 20
	family := unix.AF_INET6
	source := netip.IPv6Unspecified()
	if r.To.Addr().Is4() {
		family = unix.AF_INET
		source = netip.IPv4Unspecified()
	}
	if r.Source.IsValid() {
		source = r.Source
	}
	kind := unix.SOCK_STREAM
	if r.Protocol == lab.UDP {
		kind = unix.SOCK_DGRAM
	}
	socket, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	for range tries {
		port := firstPort + r.From.portsUsed.Add(1)%ports
		err = unix.Bind(socket, sockaddr(netip.AddrPortFrom(source, uint16(port))))
		if err == nil {
			return socket, nil
		}
	}
	return 0, errors.Join(err, unix.Close(socket))
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
