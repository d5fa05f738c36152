package sandbox

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"nomad-bridge-cni/pkg/portmap"
)

// Listener is a socket that takes new clients.
type Listener struct {
	Protocol portmap.Protocol
	netip.AddrPort
}

// Accepts reports whether the socket would get a packet to addr. The kernel's
// tables do not say whether a socket on :: refuses IPv4, and few do.
func (l Listener) Accepts(addr netip.Addr) bool {
	return l.Addr() == addr || (l.Addr().IsUnspecified() && (l.Addr().Is6() || addr.Is4()))
}

// The states, as the kernel prints them, in which a socket takes new clients.
const (
	tcpListening   = "0A"
	udpUnconnected = "07"
)

// socketTables are the files of /proc/net that list sockets.
var socketTables = []struct {
	file     string
	protocol portmap.Protocol
	state    string
}{
	{"tcp", portmap.TCP, tcpListening},
	{"tcp6", portmap.TCP, tcpListening},
	{"udp", portmap.UDP, udpUnconnected},
	{"udp6", portmap.UDP, udpUnconnected},
}

// Listeners returns the TCP and UDP listeners in the calling thread's namespace.
func Listeners() (found []Listener, err error) {
	for _, table := range socketTables {
		text, err := os.ReadFile("/proc/thread-self/net/" + table.file)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 3 && fields[3] == table.state {
				found = append(found, Listener{table.protocol, parseSocket(fields[1])})
			}
		}
	}
	return found, nil
}

// parseSocket reads "0100007F:0050": the address is printed as 32-bit words in
// the processor's order.
func parseSocket(text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(words)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	addr, _ := netip.AddrFromSlice(raw)
	port, _ := strconv.ParseUint(portText, 16, 16)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port))
}

// Listeners returns those inside the namespace.
func (n *Netns) Listeners() (found []Listener, err error) {
	err = n.Do(func() (err error) {
		found, err = Listeners()
		return err
	})
	return found, err
}
