package resolver

import (
	"context"
	"net"
	"net/netip"
	"syscall"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/services"
)

// serveUDP answers datagrams until ctx ends.
func (s *Server) serveUDP(ctx context.Context, l *listener, conn *net.UDPConn, raw syscall.RawConn) {
	received := make([]byte, services.LongestQuery)
	packed := make([]byte, dns.MaxMsgSize)
	// The queries that need no upstream reuse this value, since a garbage collection is slow with thousands of services in memory.
	q := &query{}
	for ctx.Err() == nil {
		size, from, err := conn.ReadFromUDPAddrPort(received)
		if err != nil {
			continue
		}
		client, known := s.identify(from.Addr(), l.Addr())
		if !known {
			s.counts.add(stranger)
			continue
		}
		*q = query{client: client}
		reply, forward := s.answer(q, received[:size])
		switch {
		case forward:
			own := new(*q)
			l.busy.Go(func() { s.lookUp(own, func(reply []byte) { sendTo(raw, from, reply) }) })
		case reply != nil:
			sendTo(raw, from, q.pack(reply, packed))
		}
	}
}

// sendTo drops the datagram if the socket has no room for it. A wait would hold up all other clients.
func sendTo(raw syscall.RawConn, to netip.AddrPort, datagram []byte) {
	var address unix.Sockaddr
	if to.Addr().Is4() {
		address = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	} else {
		address = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	}
	_ = raw.Control(func(fd uintptr) {
		_ = unix.Sendto(int(fd), datagram, unix.MSG_DONTWAIT, address) // The client asks again.
	})
}
