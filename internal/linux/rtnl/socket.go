package rtnl

import (
	"fmt"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// Socket makes requests in the namespace in which it was opened.
type Socket struct{ conn *nlsock.Socket }

// Open returns a socket in the calling thread's namespace.
func Open() (*Socket, error) {
	conn, err := nlsock.Open(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	// Requests need this to name a namespace or filter a dump.
	if err := unix.SetsockoptInt(conn.FD(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		conn.Close()
		return nil, fmt.Errorf("netlink strict checking needs Linux 4.20 or later: %w", err)
	}
	return &Socket{conn}, nil
}

// Close closes the socket.
func (s *Socket) Close() { s.conn.Close() }

// hostSocket lasts as long as the process.
var hostSocket = sync.OnceValues(Open)

// HostSocket returns the socket for the host's namespace. The caller must not close it.
func HostSocket() (*Socket, error) { return hostSocket() }

// Request makes a request about the host. The kernel applies the filters in a dump's header.
func Request(kind, flags int, parts ...nlsock.Part) ([][]byte, error) {
	return Host.request(kind, flags, parts...)
}

// change makes a request that has no reply.
func (s *Socket) change(kind, flags int, parts ...nlsock.Part) error {
	_, err := s.conn.Request(kind, flags|unix.NLM_F_ACK, parts...)
	return err
}

func numberAttr(kind, value int) *nl.RtAttr { return nl.NewRtAttr(kind, nl.Uint32Attr(uint32(value))) }

func addrAttr(kind int, addr netip.Addr) *nl.RtAttr { return nl.NewRtAttr(kind, addr.AsSlice()) }

func nameAttr(name string) *nl.RtAttr { return nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)) }
