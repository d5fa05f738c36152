package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// measureConnections counts TCP handshakes from the LAN through the port of one
// more container. One thread plays both ends with bare system calls, so the figure
// is the kernel's path and not the scheduler's.
func (h *host) measureConnections(running int) {
	c := h.container(usualPorts)
	h.call(add, c)
	var listener int
	h.Must(c.Do(func() (err error) {
		if listener, err = streamSocket(); err != nil {
			return err
		}
		return errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Port: lab.Port}), unix.Listen(listener, 16))
	}))
	to := &unix.SockaddrInet4{Addr: netip.MustParseAddr(lab.HostV4).As4(), Port: c.lastPort()}
	f := figure{Row: row{connections, running}}
	h.repeat(5, func() {
		h.Must(h.LAN.Do(func() error {
			start, count := time.Now(), 0.0
			for ; count == 0 || time.Since(start) < h.plan.window; count++ {
				if err := handshake(listener, to); err != nil {
					return fmt.Errorf("connect to port %d: %w", to.Port, err)
				}
			}
			f.Samples = append(f.Samples, count/time.Since(start).Seconds())
			return nil
		}))
	})
	h.Must(unix.Close(listener))
	h.record(f)
	// The connections' entries would slow down the calls that follow.
	h.trackFlows(usualFlows)
	h.call(del, c)
}

func streamSocket() (int, error) {
	return unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// handshake connects, accepts and resets, which leaves no socket in TIME_WAIT. The reset is the client's:
// after a server's, the kernel would not track the next connection from that port as a new one.
func handshake(listener int, to unix.Sockaddr) error {
	client, err := streamSocket()
	if err != nil {
		return err
	}
	reset := sync.OnceValue(func() error { return unix.Close(client) })
	defer func() { _ = reset() }()
	if err := unix.Connect(client, to); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); {
		server, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		if err == nil {
			defer unix.Close(server)
			return errors.Join(unix.SetsockoptLinger(client, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), reset())
		}
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}, 100)
	}
	return errors.New("the container saw no connection")
}
