// Package nftables makes our own nftables table match a model.Rules, over
// netlink and in one transaction.
//
// Port mappings are elements of hash maps behind a fixed set of rules, so a
// packet's cost does not depend on the number of containers.
package nftables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	nft "github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const ioTimeout = 20 * time.Second

// Conn is a netlink connection that opens on first use. Closing one after a
// deletion waits for the kernel's RCU grace period, so callers close it once
// they hold no lock, and beside other work.
type Conn struct {
	nft      *nft.Conn
	socket   *netlink.Conn
	datagram []byte
	// unwatch keeps the last caller's context from interrupting the socket. It
	// returns false if that is too late.
	unwatch func() bool
	// netns is a descriptor of the network namespace to act in, or 0 for the caller's.
	netns int
}

// InNamespace returns a Conn that acts only in the network namespace of a descriptor,
// which must stay open while the Conn is used.
func InNamespace(fd int) *Conn { return &Conn{netns: fd} }

// open readies c for operations that fail once ctx ends.
func (c *Conn) open(ctx context.Context) (err error) {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if c.nft != nil && !c.unwatch() {
		c.Close()
	}
	if c.nft == nil {
		c.nft, err = nft.New(nft.AsLasting(), nft.WithNetNSFd(c.netns), nft.WithSockOptions(func(socket *netlink.Conn) error {
			c.socket = socket
			return errors.Join(socket.SetReadBuffer(bufferSize), socket.SetWriteBuffer(bufferSize))
		}))
		if err != nil {
			return fmt.Errorf("open nftables: %w", err)
		}
	}
	socket := c.socket
	err = socket.SetDeadline(time.Now().Add(ioTimeout))
	c.unwatch = context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Now()) })
	return err
}

// Close starts to close the socket and returns at once. c can be used again.
func (c *Conn) Close() {
	if conn := c.nft; conn != nil {
		c.unwatch()
		go func() { _ = conn.CloseLasting() }()
	}
	*c = Conn{netns: c.netns}
}

// commit sends the queued transaction, if any. A connection that failed keeps its
// error and unread acknowledgements, so it is not used again.
func (c *Conn) commit(ctx context.Context) error {
	if c.nft == nil {
		return context.Cause(ctx)
	}
	if err := c.nft.Flush(); err != nil {
		c.Close()
		return errors.Join(fmt.Errorf("nftables transaction: %w", explainOverflow(err)), context.Cause(ctx))
	}
	return nil
}

// receive reads one datagram. The kernel fits a dump's datagrams to the reader's
// buffer and walks a chain from its start for each, so the buffer is the largest
// that it fills, and not the library's.
func (c *Conn) receive() ([]syscall.NetlinkMessage, error) {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var size int
	var readErr error
	if c.datagram == nil {
		c.datagram = make([]byte, 32<<10)
	}
	err = raw.Read(func(fd uintptr) bool {
		size, readErr = unix.Read(int(fd), c.datagram)
		return !errors.Is(readErr, unix.EAGAIN)
	})
	if err = errors.Join(err, readErr); err != nil {
		return nil, err
	}
	return syscall.ParseNetlinkMessage(bytes.Clone(c.datagram[:size]))
}

// Generation returns the kernel's count of nftables transactions, those of
// iptables-nft included. The kernel answers at once.
func (c *Conn) Generation() (uint32, error) {
	reply, err := c.get(context.Background(), request{kind: unix.NFT_MSG_GETGEN})
	if err != nil {
		return 0, fmt.Errorf("read the nftables generation: %w", err)
	}
	if id := reply.Get(unix.NFTA_GEN_ID); id != nil {
		return uint32(id.Number()), nil
	}
	return 0, errors.New("the kernel sent no nftables generation")
}

// TableHandle returns the number of the inet table of that name, which no later table
// gets, or 0 if there is none.
func (c *Conn) TableHandle(name string) uint64 {
	const handle = 4 // NFTA_TABLE_HANDLE
	found, _ := c.getTable(context.Background(), &nft.Table{Name: name, Family: nft.TableFamilyINet})
	return found.Get(handle).Number()
}

// Absent reports whether err means that the kernel has no nftables.
func Absent(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EPROTONOSUPPORT)
}
