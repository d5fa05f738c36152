package bench

import (
	"errors"
	"io"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// packetPath is a TCP connection between two containers, and the listener that took it. One thread plays
// both ends, so a figure is the kernel's work on the packets, with no wake-up in it.
type packetPath struct {
	from                     *lab.Netns
	to                       unix.Sockaddr
	client, server, listener int
}

// packetLoad is one kind of traffic.
type packetLoad struct {
	title string
	// measure returns the steps that it has made for each second of processor time.
	measure func(*packetPath, time.Duration) (float64, error)
	inUnit  func(rate float64) float64
}

const chunk = 128 << 10

var packetLoads = [...]packetLoad{
	{"Throughput (Gbit/s)", (*packetPath).stream, func(rate float64) float64 { return rate * chunk * 8 / 1e9 }},
	{"Round trip (µs)", (*packetPath).roundTrips, func(rate float64) float64 { return 1e6 / rate }},
	{"New connections (per s)", (*packetPath).connections, func(rate float64) float64 { return rate }},
}

func newPacketPath(h *lab.Host, from, to *lab.Netns, addr string) *packetPath {
	p := &packetPath{from: from, to: &unix.SockaddrInet4{Addr: netip.MustParseAddr(addr).As4(), Port: lab.Port}}
	h.Must(to.Do(func() (err error) {
		if p.listener, err = streamSocket(); err != nil {
			return err
		}
		return errors.Join(unix.Bind(p.listener, &unix.SockaddrInet4{Port: lab.Port}), unix.Listen(p.listener, 128))
	}))
	h.Must(from.Do(func() (err error) {
		if p.client, err = streamSocket(); err != nil {
			return err
		}
		// Reno does no pacing.
		return unix.SetsockoptString(p.client, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	}))
	if err := unix.Connect(p.client, p.to); !errors.Is(err, unix.EINPROGRESS) {
		h.Must(err)
	}
	h.Eventually(func() (err error) {
		p.server, _, err = unix.Accept4(p.listener, unix.SOCK_CLOEXEC)
		return err
	})
	for _, socket := range []int{p.client, p.server} {
		h.Must(errors.Join(
			unix.SetNonblock(socket, false),
			unix.SetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
			unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF, 8*chunk),
			unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUF, 8*chunk),
			unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 10}),
			unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 10}),
		))
	}
	return p
}

// stepsPerSecond repeats a step for about a slice. The calling goroutine must be locked to its thread.
func stepsPerSecond(slice time.Duration, step func() error) (float64, error) {
	start, used := time.Now(), threadTime()
	steps := 0.0
	for ; time.Since(start) < slice || steps == 0; steps++ {
		if err := step(); err != nil {
			return 0, err
		}
	}
	return steps / (threadTime() - used).Seconds(), nil
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // Every Linux has this clock.
	return time.Duration(now.Nano())
}

func (p *packetPath) stream(slice time.Duration) (float64, error) {
	data := make([]byte, chunk)
	return stepsPerSecond(slice, func() error { return pass(p.client, p.server, data) })
}

func (p *packetPath) roundTrips(slice time.Duration) (float64, error) {
	data := make([]byte, 1)
	return stepsPerSecond(slice, func() error {
		return errors.Join(pass(p.client, p.server, data), pass(p.server, p.client, data))
	})
}

func (p *packetPath) connections(slice time.Duration) (rate float64, err error) {
	err = p.from.Do(func() (err error) {
		rate, err = stepsPerSecond(slice, func() error { return handshake(p.listener, p.to) })
		return err
	})
	return rate, err
}

// pass writes data to one end, and reads it at the other.
func pass(from, to int, data []byte) error {
	if err := whole(unix.Write, from, data); err != nil {
		return err
	}
	return whole(unix.Read, to, data)
}

func whole(transfer func(int, []byte) (int, error), socket int, data []byte) error {
	for len(data) > 0 {
		n, err := transfer(socket, data)
		if errors.Is(err, unix.EINTR) { // one of the runtime's signals
			continue
		}
		if n <= 0 {
			return errors.Join(io.ErrUnexpectedEOF, err)
		}
		data = data[n:]
	}
	return nil
}
