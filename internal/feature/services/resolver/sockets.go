package resolver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// queueSize is the size in bytes of a UDP socket's receive queue, and of its send queue. The first holds about 8,000
// queries, which covers one client's burst, or a restart of the agent. The second holds the replies that wait for a slow link.
const queueSize = 4 << 20

// endpoint is where a socket listens.
type endpoint struct {
	protocol portmap.Protocol
	netip.AddrPort
}

// storedName is the socket's name in systemd's store.
func (e endpoint) storedName() string {
	return fmt.Sprintf("dns-%s-%x-%d", e.protocol, e.Addr().AsSlice(), e.Port())
}

// socket is a *net.UDPConn or a *net.TCPListener.
type socket interface {
	syscall.Conn
	io.Closer
	SetDeadline(time.Time) error
}

// listener is a socket that is being served.
type listener struct {
	endpoint
	socket socket
	stop   context.CancelFunc
	// busy counts the goroutines that use the socket, or a connection from it.
	busy sync.WaitGroup
}

// listenOn opens those of a gateway's two sockets that are not open.
func (s *Server) listenOn(gateway netip.Addr) error {
	udpErr := s.listen(endpoint{portmap.UDP, netip.AddrPortFrom(gateway, model.DNSPort)})
	tcpErr := s.listen(endpoint{portmap.TCP, netip.AddrPortFrom(gateway, model.ResolverTCPPort)})
	return cmp.Or(udpErr, tcpErr)
}

func (s *Server) listen(at endpoint) error {
	if s.listeners[at] != nil {
		return nil
	}
	opened, err := s.inheritOrBind(at)
	if err != nil {
		return err
	}
	raw, err := opened.SyscallConn()
	if err != nil {
		return errors.Join(err, opened.Close())
	}

	ctx, stop := context.WithCancel(context.Background())
	l := &listener{endpoint: at, socket: opened, stop: stop}
	s.listeners[at] = l
	switch opened := opened.(type) {
	case *net.UDPConn:
		l.busy.Go(func() { s.serveUDP(ctx, l, opened, raw) })
	case *net.TCPListener:
		l.busy.Go(func() { s.serveTCP(ctx, l, opened) })
	}
	// systemd ignores a socket that it has already.
	s.warn("a restart will lose DNS queries", s.sources.Sockets.Put(at.storedName(), raw))
	return nil
}

// close stops reading from a socket, and closes it in the background once its queries are answered.
func (s *Server) close(l *listener) {
	delete(s.listeners, l.endpoint)
	l.stop()
	_ = l.socket.SetDeadline(time.Now()) // It fails only for a socket that is closed.
	s.closing.Go(func() {
		l.busy.Wait()
		_ = l.socket.Close()
	})
}

func (s *Server) inheritOrBind(at endpoint) (socket, error) {
	file := s.sources.Sockets.Take(at.storedName())
	if file == nil {
		return bind(at)
	}
	defer file.Close()
	if at.protocol == portmap.UDP {
		return asSocket(net.FilePacketConn(file))
	}
	return asSocket(net.FileListener(file))
}

func bind(at endpoint) (socket, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = setOptions(int(fd), at.protocol) })
		return cmp.Or(controlErr, err)
	}}
	config.SetMultipathTCP(false)
	if at.protocol == portmap.UDP {
		return asSocket(config.ListenPacket(context.Background(), "udp", at.String()))
	}
	return asSocket(config.Listen(context.Background(), "tcp", at.String()))
}

func asSocket(opened io.Closer, err error) (socket, error) {
	if err != nil {
		return nil, err
	}
	return opened.(socket), nil
}

func setOptions(fd int, protocol portmap.Protocol) error {
	err := errors.Join(
		// The gateway's address comes and goes with its link.
		unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1),
		// A dnsmasq on all addresses has this option too, and keeps all but the gateway.
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(model.ResolverMark)),
	)
	if protocol == portmap.TCP {
		return err
	}
	return errors.Join(err, nlsock.SetReceiveQueue(fd, queueSize), nlsock.SetSendQueue(fd, queueSize))
}
