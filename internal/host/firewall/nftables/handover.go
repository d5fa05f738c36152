package nftables

// HandOver passes the socket, if it is open, to give, and then closes it. Only the last
// process to close it waits for the kernel.
func (c *Conn) HandOver(give func(fd int)) {
	if c.socket == nil {
		return
	}
	if raw, err := c.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { give(int(fd)) }) // it fails only if the socket is closed
	}
	c.unwatch()
	_ = c.nft.CloseLasting()
	*c = Conn{netns: c.netns}
}
