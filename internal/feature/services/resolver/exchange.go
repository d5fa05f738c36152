package resolver

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"
)

// portTime is for how long a UDP socket takes new queries. A socket for each query would cost more than all else,
// and fill the host's connection table. A port that stayed for long could be found by someone who forges responses.
const portTime = time.Second

// exchanger asks single servers. Its zero value is ready for use.
type exchanger struct {
	mu sync.Mutex
	// current is nil while no socket is younger than portTime.
	current *generation
}

// generation has the idle sockets that were opened within one portTime.
type generation struct {
	idle map[netip.AddrPort][]*upstreamSocket
}

// upstreamSocket has a random port, and serves one query at a time.
type upstreamSocket struct {
	*net.UDPConn
	generation *generation
	buffer     [dns.DefaultMsgSize]byte
}

// exchange returns a server's response, or nil after a failure or once ctx has ended.
func (e *exchanger) exchange(ctx context.Context, server netip.AddrPort, q question) *dns.Msg {
	if q.overTCP {
		return exchangeOverTCP(ctx, server, q.message())
	}
	socket, err := e.take(server)
	if err != nil {
		return nil
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	response := socket.exchange(q.message())
	if isOpen := stop(); !isOpen || response == nil || !e.keep(server, socket) {
		_ = socket.Close()
	}
	return response
}

// take returns an idle socket, or else a new one.
func (e *exchanger) take(server netip.AddrPort) (socket *upstreamSocket, err error) {
	e.mu.Lock()
	if e.current == nil {
		e.current = &generation{idle: map[netip.AddrPort][]*upstreamSocket{}}
		time.AfterFunc(portTime, e.endGeneration)
	}
	current := e.current
	if idle := current.idle[server]; len(idle) > 0 {
		socket, current.idle[server] = idle[0], idle[1:]
	}
	e.mu.Unlock()
	if socket != nil {
		return socket, nil
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(server))
	return &upstreamSocket{UDPConn: conn, generation: current}, err
}

// keep reports whether the socket is young enough to wait for another query.
func (e *exchanger) keep(server netip.AddrPort, socket *upstreamSocket) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if socket.generation != e.current {
		return false
	}
	e.current.idle[server] = append(e.current.idle[server], socket)
	return true
}

func (e *exchanger) endGeneration() {
	e.mu.Lock()
	ended := e.current
	e.current = nil
	e.mu.Unlock()
	for _, sockets := range ended.idle {
		for _, socket := range sockets {
			_ = socket.Close()
		}
	}
}

// exchange repeats the query until it has a response, or the socket fails or is closed.
func (s *upstreamSocket) exchange(query *dns.Msg) *dns.Msg {
	packed, err := query.Pack()
	if err != nil {
		return nil
	}
	for {
		if _, err := s.Write(packed); err != nil {
			return nil
		}
		_ = s.SetReadDeadline(time.Now().Add(patience))
		response, err := s.await(query)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return response
		}
	}
}

// await skips any datagram that is not a sound response to the query.
func (s *upstreamSocket) await(query *dns.Msg) (*dns.Msg, error) {
	for {
		size, err := s.Read(s.buffer[:])
		if err != nil {
			return nil, err
		}
		m := &dns.Msg{}
		// A server may cut a message in the middle of a record.
		readable := m.Unpack(s.buffer[:size]) == nil || m.Truncated
		if readable && responds(m, query) {
			return m, nil
		}
	}
}

func exchangeOverTCP(ctx context.Context, server netip.AddrPort, query *dns.Msg) *dns.Msg {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", server.String())
	if err != nil {
		return nil
	}
	defer socket.Close()
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	defer stop()

	conn := &dns.Conn{Conn: socket}
	if err := conn.WriteMsg(query); err != nil {
		return nil
	}
	response, err := conn.ReadMsg()
	if err != nil || !responds(response, query) {
		return nil
	}
	return response
}

func responds(m, query *dns.Msg) bool {
	if !m.Response || m.Id != query.Id {
		return false
	}
	if len(m.Question) == 0 { // Some servers leave it out of an error.
		return !settles(m)
	}
	got, want := m.Question[0], query.Question[0]
	return strings.EqualFold(got.Name, want.Name) && got.Qtype == want.Qtype && got.Qclass == want.Qclass
}
