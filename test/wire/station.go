package wire

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/test/lab"
)

// Number is all that a message holds.
type Number uint64

const messageSize = 8

func (n Number) bytes() []byte { return binary.BigEndian.AppendUint64(nil, uint64(n)) }

// Arrival is a message that a station has received.
type Arrival struct {
	Number Number
	At     *Station
	// Port is the station's own, and Sender the address and port that it saw.
	Port   int
	Sender string
	// Reply sends a message back on the same connection.
	Reply func(Number)
}

// Log collects the arrivals at any number of stations. Its zero value is ready for use.
type Log struct {
	mu       sync.Mutex
	arrivals []Arrival
}

// Take returns the arrivals since its last call.
func (l *Log) Take() []Arrival {
	l.mu.Lock()
	defer l.mu.Unlock()
	taken := l.arrivals
	l.arrivals = nil
	return taken
}

func (l *Log) add(a Arrival) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.arrivals = append(l.arrivals, a)
}

// Station is a namespace that sends and receives messages.
type Station struct {
	netns *lab.Netns
	log   *Log
	// datagrams has the UDP socket of each port on which it listens.
	datagrams map[int]*net.UDPConn
	// portsUsed counts the source ports that its bursts have taken.
	portsUsed atomic.Uint32
	// open ends when the station is closed, and each of its sockets with it.
	open  context.Context
	close context.CancelFunc
}

// Listen makes a station that takes TCP and UDP at these ports of all the namespace's addresses.
func Listen(netns *lab.Netns, log *Log, ports ...int) (*Station, error) {
	s := &Station{netns: netns, log: log, datagrams: map[int]*net.UDPConn{}}
	s.open, s.close = context.WithCancel(context.Background())
	return s, netns.Do(func() (err error) {
		for _, port := range ports {
			err = errors.Join(err, s.listen(port))
		}
		return err
	})
}

// Close closes all of its sockets, which would keep the namespace alive.
func (s *Station) Close() { s.close() }

func (s *Station) listen(port int) error {
	var config net.ListenConfig
	address := "[::]:" + strconv.Itoa(port)
	listener, err := config.Listen(s.open, "tcp", address)
	if err != nil {
		return err
	}
	go s.accept(listener)
	packets, err := config.ListenPacket(s.open, "udp", address)
	if err != nil {
		return err
	}
	conn := packets.(*net.UDPConn)
	s.datagrams[port] = conn
	go s.receiveDatagrams(conn)
	const roomForBursts = 1 << 20
	return conn.SetReadBuffer(roomForBursts)
}

// own has a socket closed with the station, or earlier by the function that it returns.
func (s *Station) own(socket io.Closer) (release func()) {
	stop := context.AfterFunc(s.open, func() { _ = socket.Close() })
	return func() {
		stop()
		_ = socket.Close()
	}
}

func (s *Station) accept(listener net.Listener) {
	defer s.own(listener)()
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go s.receiveStream(conn.(*net.TCPConn))
	}
}

func (s *Station) receiveStream(conn *net.TCPConn) {
	defer s.own(conn)()
	_ = conn.SetLinger(0) // It fails only if the connection has ended already.
	data := make([]byte, messageSize)
	for {
		if _, err := io.ReadFull(conn, data); err != nil {
			return
		}
		s.note(data, conn, conn.RemoteAddr(), func(n Number) { write(conn, n) })
	}
}

func (s *Station) receiveDatagrams(conn *net.UDPConn) {
	defer s.own(conn)()
	data := make([]byte, messageSize)
	for {
		_, sender, err := conn.ReadFromUDP(data)
		if err != nil {
			return
		}
		s.note(data, conn, sender, func(n Number) { writeTo(conn, sender, n) })
	}
}

func (s *Station) note(data []byte, conn net.Conn, sender net.Addr, reply func(Number)) {
	number := Number(binary.BigEndian.Uint64(data))
	s.log.add(Arrival{Number: number, At: s, Port: localPort(conn), Sender: sender.String(), Reply: reply})
}

func localPort(conn net.Conn) int {
	if addr, ok := conn.LocalAddr().(*net.UDPAddr); ok {
		return addr.Port
	}
	return conn.LocalAddr().(*net.TCPAddr).Port
}

// longestWrite keeps a socket whose packets are stuck from holding up the test.
const longestWrite = 100 * time.Millisecond

// write ignores errors, since a message that could not be sent shows as one that has not arrived.
func write(conn net.Conn, n Number) {
	_ = conn.SetWriteDeadline(time.Now().Add(longestWrite))
	_, _ = conn.Write(n.bytes())
}

// writeTo is write for a socket that is not connected.
func writeTo(conn *net.UDPConn, to *net.UDPAddr, n Number) {
	_ = conn.SetWriteDeadline(time.Now().Add(longestWrite))
	_, _ = conn.WriteToUDP(n.bytes(), to)
}
