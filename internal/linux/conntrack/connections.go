package conntrack

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Connection is a tracked flow of any protocol.
type Connection struct {
	Original, Reply Tuple
	Protocol        uint8
}

// Fate is what becomes of a connection.
type Fate int

// The fates.
const (
	Keep Fate = iota
	Delete
	Mark
)

// Review asks the fate of every connection, in one walk of the table. mark replaces
// the connection mark of those that are to have one.
func Review(mark uint32, fateOf func(Connection) Fate) error {
	var requests []*nl.NetlinkRequest
	dump := newRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	dump.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC})
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		c, original, zone := parseConnection(message)
		if original == nil { // a request to delete that has no tuple would flush the whole table
			return true
		}
		var req *nl.NetlinkRequest
		switch fateOf(c) {
		case Keep:
			return true
		case Delete:
			req = newRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
		case Mark:
			req = newRequest(nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK)
			zone = append(nl.NewRtAttr(nl.CTA_MARK, nl.BEUint32Attr(mark)).Serialize(), zone...)
		}
		for _, part := range [][]byte{message[:nl.SizeofNfgenmsg], original, zone} {
			req.AddRawData(part)
		}
		requests = append(requests, req)
		return true
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return fmt.Errorf("list conntrack entries: %w", err)
	}
	return sendAll(requests)
}

func sendAll(requests []*nl.NetlinkRequest) error {
	if len(requests) == 0 {
		return nil
	}
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return err
	}
	defer socket.Close()
	shared := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	for _, req := range requests {
		req.Sockets = shared
		if _, err := req.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("change a conntrack entry: %w", err)
		}
	}
	return nil
}

// parseConnection also returns the attributes by which the kernel knows the connection.
func parseConnection(message []byte) (c Connection, original, zone []byte) {
	for kind, attr := range attributes(message[min(len(message), nl.SizeofNfgenmsg):]) {
		switch kind {
		case nl.CTA_TUPLE_ORIG:
			original = attr
			c.Original, c.Protocol = parseTuple(attr)
		case nl.CTA_TUPLE_REPLY:
			c.Reply, _ = parseTuple(attr)
		case nl.CTA_ZONE:
			zone = attr
		}
	}
	return c, original, zone
}
