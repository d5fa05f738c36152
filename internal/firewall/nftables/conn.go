// Package nftables makes our own nftables table match a model.Rules, over
// netlink and in one transaction.
//
// Port mappings are elements of hash maps behind a fixed set of rules, so a
// packet's cost does not depend on the number of containers.
package nftables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	nft "github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// bufferSize fits the largest transaction and its acknowledgements. With the
	// default, a large batch fails or reports ENOBUFS although it was committed.
	bufferSize = 16 << 20
	ioTimeout  = 20 * time.Second
)

// Conn is a netlink connection that opens on first use. Closing one after a
// deletion waits for the kernel's RCU grace period, so callers close it once
// they hold no lock, and beside other work.
type Conn struct {
	nft    *nft.Conn
	socket *netlink.Conn
}

func (c *Conn) open() (err error) {
	if c.nft == nil {
		c.nft, err = nft.New(nft.AsLasting(), nft.WithSockOptions(func(socket *netlink.Conn) error {
			c.socket = socket
			return errors.Join(socket.SetReadBuffer(bufferSize), socket.SetWriteBuffer(bufferSize))
		}))
		if err != nil {
			return fmt.Errorf("open nftables: %w", err)
		}
	}
	return c.socket.SetDeadline(time.Now().Add(ioTimeout))
}

// Close starts to close the socket and returns at once. c can be used again.
func (c *Conn) Close() {
	if conn := c.nft; conn != nil {
		go func() { _ = conn.CloseLasting() }()
	}
	c.nft, c.socket = nil, nil
}

// commit sends the queued transaction. A connection that failed keeps its
// error and unread acknowledgements, so it is not used again.
func (c *Conn) commit() error {
	if err := c.nft.Flush(); err != nil {
		c.Close()
		return fmt.Errorf("nftables transaction: %w", err)
	}
	return nil
}

// Generation returns the kernel's count of nftables transactions, those of
// iptables-nft included.
func (c *Conn) Generation() (uint32, error) {
	if err := c.open(); err != nil {
		return 0, err
	}
	const headerLen = 4 // struct nfgenmsg
	replies, err := c.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request},
		Data:   make([]byte, headerLen),
	})
	if err != nil {
		return 0, fmt.Errorf("read the nftables generation: %w", err)
	}
	for _, reply := range replies {
		attrs, _ := netlink.UnmarshalAttributes(reply.Data[min(headerLen, len(reply.Data)):])
		for _, attr := range attrs {
			if attr.Type == unix.NFTA_GEN_ID && len(attr.Data) == 4 {
				return binary.BigEndian.Uint32(attr.Data), nil
			}
		}
	}
	return 0, errors.New("the kernel sent no nftables generation")
}

// Absent reports whether err means that the kernel has no nftables.
func Absent(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EPROTONOSUPPORT)
}
