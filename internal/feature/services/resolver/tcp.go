package resolver

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/linux/pace"
)

const (
	// firstQueryTime is how long a new connection may stay silent. A server that stops waits for it.
	firstQueryTime = drainTime
	idleTime       = 10 * time.Second
	writeTime      = time.Second
	// A reply counts against its client's rate as one query for each so many bytes.
	bytesPerQuery = 128
)

var errQueryTooLong = errors.New("the query is too long")

// serveTCP takes connections until ctx ends.
func (s *Server) serveTCP(ctx context.Context, l *listener, socket *net.TCPListener) {
	const pause = 50 * time.Millisecond
	for ctx.Err() == nil {
		conn, err := socket.AcceptTCP()
		if err != nil {
			pace.Sleep(ctx, pause) // The process may have run out of descriptors.
			continue
		}
		l.busy.Go(func() {
			defer conn.Close()
			s.serveConnection(ctx, l, conn)
		})
	}
}

// serveConnection answers queries in the order in which their answers are ready.
func (s *Server) serveConnection(ctx context.Context, l *listener, conn *net.TCPConn) {
	from, _ := conn.RemoteAddr().(*net.TCPAddr)
	client, known := s.identify(from.AddrPort().Addr(), l.Addr())
	if !known {
		s.counts.add(stranger)
		return
	}
	limiter := s.clients.connect(client)
	if limiter == nil {
		s.counts.add(overLimit)
		return
	}
	defer s.clients.disconnect(client)
	var lookups sync.WaitGroup
	defer lookups.Wait()

	c := connection{conn, limiter}
	_ = conn.SetReadDeadline(time.Now().Add(firstQueryTime))
	for message, err := c.read(); err == nil; message, err = c.readNext(ctx) {
		q := &query{client: client, overTCP: true}
		reply, forward := s.answer(q, message)
		switch {
		case forward:
			lookups.Go(func() { s.lookUp(q, c.write) })
		case reply != nil:
			c.write(q.pack(reply, nil))
		default:
			return
		}
	}
}

type connection struct {
	*net.TCPConn
	// limiter is shared by all of the client's connections.
	limiter *rate.Limiter
}

func (c connection) read() ([]byte, error) {
	var size uint16
	if err := binary.Read(c, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if size > services.LongestQuery {
		return nil, errQueryTooLong
	}
	message := make([]byte, size)
	_, err := io.ReadFull(c, message)
	return message, err
}

// readNext reads a query after the first, once the client's rate allows. It gives up when ctx ends: a client that
// keeps its connection must expect the server to close it, and asks again (RFC 7766).
func (c connection) readNext(ctx context.Context) ([]byte, error) {
	if err := c.limiter.Wait(ctx); err != nil {
		return nil, err
	}
	_ = c.SetReadDeadline(time.Now().Add(idleTime))
	stop := context.AfterFunc(ctx, func() { _ = c.SetReadDeadline(time.Now()) })
	defer stop()
	return c.read()
}

// write closes the connection if the client does not take the reply. It is safe for concurrent use.
func (c connection) write(reply []byte) {
	framed := binary.BigEndian.AppendUint16(nil, uint16(len(reply)))
	_ = c.SetWriteDeadline(time.Now().Add(writeTime))
	if _, err := c.Write(append(framed, reply...)); err != nil {
		_ = c.Close()
		return
	}
	time.Sleep(min(c.limiter.ReserveN(time.Now(), len(reply)/bytesPerQuery).Delay(), writeTime))
}
