package site

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Secret begins the names of containers whose traffic a Capture must not see. Their servers' answers have it.
const Secret = "secret-"

// Capture looks at every frame on the router and its switches, as an eavesdropper there would.
type Capture struct {
	mu    sync.Mutex
	plain []string
}

// Capture listens until the test ends.
func (s *Site) Capture() *Capture {
	s.T.Helper()
	const room = 32 << 20
	everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	var fd int
	s.Must(s.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(everyProtocol))
		return err
	}))
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, room) != nil { // as in a user namespace
		s.Must(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, room))
	}
	socket := os.NewFile(uintptr(fd), "capture")
	s.T.Cleanup(func() { _ = socket.Close() })

	c := &Capture{}
	go func() {
		packet := make([]byte, 1<<16)
		for {
			size, err := socket.Read(packet)
			if err != nil && s.T.Context().Err() != nil {
				return
			}
			c.look(packet[:size]) // A link that goes down brings an error, and no bytes.
		}
	}()
	return c
}

func (c *Capture) look(packet []byte) {
	// The second is what lab.Netns.Transfer sends.
	if !bytes.Contains(packet, []byte(Secret)) && !bytes.Contains(packet, []byte("transfertransfer")) {
		return
	}
	addrs := packet[12:20]
	if packet[0]>>4 == 6 {
		addrs = packet[8:40]
	}
	from, _ := netip.AddrFromSlice(addrs[:len(addrs)/2])
	to, _ := netip.AddrFromSlice(addrs[len(addrs)/2:])
	c.mu.Lock()
	defer c.mu.Unlock()
	c.plain = append(c.plain, fmt.Sprintf("%s > %s", from, to))
}

// Plain returns an error if a container's payload has been seen since the last call.
func (c *Capture) Plain() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	plain := c.plain
	c.plain = nil
	if len(plain) == 0 {
		return nil
	}
	return fmt.Errorf("%d packets had a container's payload in plain text, the first %q", len(plain), plain[:min(len(plain), 6)])
}
