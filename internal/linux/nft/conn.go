package nft

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const ioTimeout = 20 * time.Second

// Conn is a netlink connection that opens on first use. It is not safe for concurrent use.
//
// Closing one after a deletion waits for the kernel's RCU grace period. Callers therefore
// close it once they hold no lock.
type Conn struct {
	// batch collects the messages of a transaction. Queries use its socket directly.
	batch    *nftables.Conn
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
func (c *Conn) open(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if c.batch != nil {
		interrupted := !c.unwatch()
		if interrupted {
			c.Close()
		}
	}
	if c.batch == nil {
		if err := c.dial(); err != nil {
			return fmt.Errorf("open nftables: %w", err)
		}
	}
	socket := c.socket
	err := socket.SetDeadline(time.Now().Add(ioTimeout))
	c.unwatch = context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Now()) })
	return err
}

func (c *Conn) dial() (err error) {
	adopt := func(socket *netlink.Conn) error {
		c.socket = socket
		return errors.Join(socket.SetReadBuffer(bufferSize), socket.SetWriteBuffer(bufferSize))
	}
	c.batch, err = nftables.New(nftables.AsLasting(), nftables.WithNetNSFd(c.netns), nftables.WithSockOptions(adopt))
	return err
}

// Close starts to close the socket and returns at once. c can be used again.
func (c *Conn) Close() {
	if batch := c.batch; batch != nil {
		c.unwatch()
		go func() { _ = batch.CloseLasting() }()
	}
	*c = Conn{netns: c.netns}
}

// HandOver passes the socket, if it is open, to give, and then closes it. Only the last
// process to close it waits for the kernel.
func (c *Conn) HandOver(give func(fd int)) {
	if c.batch == nil {
		return
	}
	if raw, err := c.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { give(int(fd)) }) // It fails only if the socket is closed.
	}
	c.unwatch()
	_ = c.batch.CloseLasting()
	*c = Conn{netns: c.netns}
}

// receive reads one datagram. The kernel fits a dump's datagrams to the reader's buffer,
// and walks a chain from its start for each. So this buffer is the largest that the kernel
// fills, which is larger than the library's.
func (c *Conn) receive() ([]syscall.NetlinkMessage, error) {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	if c.datagram == nil {
		c.datagram = make([]byte, 32<<10)
	}
	var size int
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		size, readErr = unix.Read(int(fd), c.datagram)
		return !errors.Is(readErr, unix.EAGAIN)
	})
	if err := errors.Join(err, readErr); err != nil {
		return nil, err
	}
	return syscall.ParseNetlinkMessage(bytes.Clone(c.datagram[:size]))
}

// Absent reports whether err means that the kernel has no nftables.
func Absent(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EPROTONOSUPPORT)
}
