package lab

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Port is where every container and neighbour listens, on TCP and UDP.
const Port = 80

// Protocol is what Ask speaks.
type Protocol string

// The protocols that Serve answers.
const (
	TCP Protocol = "tcp"
	UDP Protocol = "udp"
)

// Answer is a server's reply: who it is, and whom it saw asking.
type Answer struct {
	Server string
	Client netip.Addr
	// Source is the address that the client really had.
	Source netip.Addr
}

// patience scales every wait for a packet, for the VM lane's emulated processor.
func patience(d time.Duration) time.Duration {
	if os.Getenv("LAB_VM") != "" {
		return 3 * d
	}
	return d
}

// Serve answers on a port of all the namespace's addresses, with its name and the
// client's address.
func (n *Netns) Serve(port int) {
	n.h.T.Helper()
	n.h.Must(n.Do(func() error {
		var config net.ListenConfig
		for _, family := range []string{"4", "6"} {
			stream, err := config.Listen(context.Background(), "tcp"+family, ":"+strconv.Itoa(port))
			if err != nil {
				return err
			}
			packets, err := config.ListenPacket(context.Background(), "udp"+family, ":"+strconv.Itoa(port))
			if err != nil {
				return err
			}
			n.servers = append(n.servers, stream, packets)
			go n.serveStream(stream)
			wantDestinations(packets.(*net.UDPConn), family == "6")
			go n.servePackets(packets.(*net.UDPConn), family == "6")
		}
		return nil
	}))
}

func (n *Netns) reply(client net.Addr) []byte {
	host, _, _ := net.SplitHostPort(client.String())
	return []byte(n.Name + " " + host + "\n")
}

func (n *Netns) serveStream(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			// The client resets the connection, so no half-closed socket lingers
			// here and keeps the namespace alive.
			_ = conn.SetDeadline(time.Now().Add(2 * time.Second))
			_, _ = conn.Write(n.reply(conn.RemoteAddr()))
			_, _ = conn.Read(make([]byte, 1))
			_ = conn.(*net.TCPConn).SetLinger(0)
			_ = conn.Close()
		}()
	}
}

func wantDestinations(conn *net.UDPConn, ipv6 bool) {
	level, option := syscall.IPPROTO_IP, syscall.IP_PKTINFO
	if ipv6 {
		level, option = syscall.IPPROTO_IPV6, syscall.IPV6_RECVPKTINFO
	}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), level, option, 1) })
	}
}

// servePackets replies from the address that was asked, as a server bound to it would.
func (n *Netns) servePackets(conn *net.UDPConn, ipv6 bool) {
	data, control := make([]byte, 64), make([]byte, 64)
	for {
		_, size, _, client, err := conn.ReadMsgUDP(data, control)
		if err != nil {
			return
		}
		// Keep the address in the packet information, and let routing pick the link.
		if index := syscall.CmsgLen(0); size > 0 {
			if ipv6 {
				index += net.IPv6len
			}
			clear(control[index : index+4])
		}
		_, _, _ = conn.WriteMsgUDP(n.reply(client), control[:size], client)
	}
}

// nextSourcePort goes through the ephemeral ports in turn. The kernel's random
// choice would now and then repeat a flow that is still tracked, such as an unanswered
// SYN's, which keeps its old translation and may pass the firewall as established.
func (h *Host) nextSourcePort() int {
	const first, last = 32768, 60999
	return first + int(h.flows.Add(1)%(last-first+1))
}

// Dial connects from inside the namespace.
func (n *Netns) Dial(protocol Protocol, host string, port int, timeout time.Duration) (conn net.Conn, err error) {
	dialer := net.Dialer{Timeout: timeout}
	err = n.Do(func() (err error) {
		for range 10 {
			if source := n.h.nextSourcePort(); protocol == UDP {
				dialer.LocalAddr = &net.UDPAddr{Port: source}
			} else {
				dialer.LocalAddr = &net.TCPAddr{Port: source}
			}
			conn, err = dialer.DialContext(n.h.T.Context(), string(protocol), net.JoinHostPort(host, strconv.Itoa(port)))
			if !errors.Is(err, syscall.EADDRINUSE) {
				break
			}
		}
		return err
	})
	if stream, ok := conn.(*net.TCPConn); ok {
		err = stream.SetLinger(0)
	}
	return conn, err
}

// Exchange puts one question on a connection from Dial.
func Exchange(conn net.Conn, timeout time.Duration) (Answer, error) {
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if _, datagram := conn.(*net.UDPConn); datagram {
		if _, err := conn.Write([]byte("?")); err != nil {
			return Answer{}, err
		}
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	server, client, _ := strings.Cut(strings.TrimSpace(line), " ")
	addr, _ := netip.ParseAddr(client)
	source, _ := netip.ParseAddrPort(conn.LocalAddr().String())
	return Answer{server, addr, source.Addr()}, err
}

func (n *Netns) ask(protocol Protocol, host string, port int, timeout time.Duration) (Answer, error) {
	conn, err := n.Dial(protocol, host, port, patience(timeout))
	if err != nil {
		return Answer{}, err
	}
	defer conn.Close()
	return Exchange(conn, patience(timeout))
}

// Ask makes one connection, or sends one datagram, and returns the answer.
func (n *Netns) Ask(protocol Protocol, host string, port int) (Answer, error) {
	return n.ask(protocol, host, port, 3*time.Second)
}

// Glance is Ask for a path that should be closed, and so does not wait long.
func (n *Netns) Glance(protocol Protocol, host string, port int) (Answer, error) {
	return n.ask(protocol, host, port, 300*time.Millisecond)
}

// Reach returns an error unless server answers at host:port on UDP and TCP. UDP
// goes first and is not repeated, so a path that only works after a while fails.
func (n *Netns) Reach(host string, port int, server string) (err error) {
	for _, protocol := range []Protocol{UDP, TCP} {
		if answer, askErr := n.Ask(protocol, host, port); askErr != nil || answer.Server != server {
			err = errors.Join(err, fmt.Errorf("%s from %s to %s port %d: answered by %q, want %q", protocol, n.Name, host, port, answer.Server, server), askErr)
		}
	}
	return err
}

// Reaches fails the test unless Reach succeeds.
func (n *Netns) Reaches(host string, port int, server string) {
	n.h.T.Helper()
	if err := n.Reach(host, port, server); err != nil {
		n.h.T.Error(err)
	}
}

// Miss returns an error if anything answers at host:port.
func (n *Netns) Miss(host string, port int) error {
	errs := make(chan error)
	for _, protocol := range []Protocol{UDP, TCP} {
		go func() {
			answer, err := n.Glance(protocol, host, port)
			if err != nil {
				errs <- nil
				return
			}
			errs <- fmt.Errorf("%s from %s to %s port %d: answered by %q, want no answer", protocol, n.Name, host, port, answer.Server)
		}()
	}
	return errors.Join(<-errs, <-errs)
}

// Misses fails the test unless Miss succeeds.
func (n *Netns) Misses(host string, port int) {
	n.h.T.Helper()
	if err := n.Miss(host, port); err != nil {
		n.h.T.Error(err)
	}
}
