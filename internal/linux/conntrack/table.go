package conntrack

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/sysctl"
)

// The kinds of request. One for a new connection changes an existing one.
const (
	getRequest    = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_GET
	newRequest    = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_NEW
	deleteRequest = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_DELETE
)

// Connection is a tracked flow of any protocol. Reply is Original reversed, unless it is NATed.
type Connection struct {
	Original, Reply Tuple
	Protocol        uint8
	// Replied means that a packet has come in the direction of Reply.
	Replied bool
	Mark    uint32
	// Labels is the kernel's bitmap of them.
	Labels [16]byte
	// Master is set if a helper has expected the connection, as that for FTP does a data connection.
	Master Master
	// key is the kernel's own description, by which a request names the connection. Only the
	// connections that a listing has returned have one.
	key nlsock.Bytes
}

// Tuple is one direction of a connection.
type Tuple struct{ Src, Dst netip.AddrPort }

// Master names a connection by its original direction.
type Master struct {
	Tuple
	Protocol uint8
}

// IsValid reports whether there is such a connection.
func (m Master) IsValid() bool { return m.Src.IsValid() }

// AsMaster returns the name that c has in the connections which were expected for it.
func (c Connection) AsMaster() Master { return Master{c.Original, c.Protocol} }

// Redirected reports whether NAT has changed the connection's destination.
func (c Connection) Redirected() bool { return c.Reply.Src != c.Original.Dst }

// List returns the connections, of every family and protocol, for which selects is true.
// After an error it returns those that it has found so far.
func List(selects func(Connection) bool) ([]Connection, error) {
	return walk(unix.AF_UNSPEC, nil, selects)
}

// walk goes through one family's connections. The kernel sends only those that match the
// attributes in filter, if it understands them.
func walk(family uint8, filter []nlsock.Part, selects func(Connection) bool) (found []Connection, err error) {
	socket, err := nlsock.Open(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("list conntrack entries: %w", err)
	}
	defer socket.Close()
	request := append([]nlsock.Part{&nl.Nfgenmsg{NfgenFamily: family}}, filter...)
	visit := func(message []byte) { found = collect(found, message, selects) }
	err = socket.Visit(visit, getRequest, unix.NLM_F_DUMP, request...)
	// A busy table changes during every walk, so another would be no better.
	if err != nil && !errors.Is(err, nlsock.ErrInterrupted) {
		return found, fmt.Errorf("list conntrack entries: %w", err)
	}
	return found, nil
}

// Remove deletes connections that a listing has returned. One that has ended since is no
// error. If another has begun with the same addresses and ports, that one is deleted.
func Remove(connections []Connection) error {
	if err := change(connections, deleteRequest); err != nil {
		return fmt.Errorf("delete a conntrack entry: %w", err)
	}
	return nil
}

// SetMark replaces the connection mark of connections that a listing has returned. It treats
// those that have ended as Remove does.
func SetMark(connections []Connection, mark uint32) error {
	if err := change(connections, newRequest, nl.NewRtAttr(nl.CTA_MARK, nl.BEUint32Attr(mark))); err != nil {
		return fmt.Errorf("mark a conntrack entry: %w", err)
	}
	return nil
}

var errNotListed = errors.New("the connection does not come from a listing")

// change makes one request for each connection.
func change(connections []Connection, kind int, attrs ...nlsock.Part) error {
	if len(connections) == 0 {
		return nil
	}
	socket, err := nlsock.Open(unix.NETLINK_NETFILTER)
	if err != nil {
		return err
	}
	defer socket.Close()
	for _, c := range connections {
		if c.key == nil {
			return errNotListed
		}
		request := append([]nlsock.Part{c.key}, attrs...)
		_, err := socket.Request(kind, unix.NLM_F_ACK, request...)
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}

// countEntries returns the size of the table, or more than any if that is unknown.
func countEntries() int {
	text, _ := sysctl.Key("net/netfilter/nf_conntrack_count").Get()
	count, err := strconv.Atoi(text)
	if err != nil {
		return math.MaxInt
	}
	return count
}
