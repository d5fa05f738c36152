package nft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// MaxTaken is how many elements one Take may have, so that the kernel's replies fit the smallest netlink buffer.
const MaxTaken = 256

// Take deletes elements of one set in one transaction, and returns them as they were at that moment. Packets
// may have been counted since the set was read, and none of those is lost. It fails with ENOENT, and deletes
// nothing, if an element is gone.
func (c *Conn) Take(ctx context.Context, t TableID, set string, keys []string) (taken []Counted, err error) {
	batch, err := deletionWithEcho(t, set, keys)
	if err != nil {
		return nil, err
	}
	if err := c.open(ctx); err != nil {
		return nil, err
	}
	_, err = c.socket.SendMessages(batch)
	if err == nil {
		taken, err = c.receiveEchoes(set)
	}
	if err != nil {
		c.Close()
		return nil, errors.Join(fmt.Errorf("take elements from set %s of table %s: %w", set, t.Name, err), context.Cause(ctx))
	}
	return taken, nil
}

// deletionWithEcho returns the messages of that transaction. The library cannot ask for an echo.
func deletionWithEcho(t TableID, set string, keys []string) ([]netlink.Message, error) {
	attrs := netlink.NewAttributeEncoder()
	attrs.String(unix.NFTA_SET_ELEM_LIST_TABLE, t.Name)
	attrs.String(unix.NFTA_SET_ELEM_LIST_SET, set)
	attrs.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func(list *netlink.AttributeEncoder) error {
		for _, key := range keys {
			list.Nested(unix.NFTA_LIST_ELEM, func(element *netlink.AttributeEncoder) error {
				element.Nested(unix.NFTA_SET_ELEM_KEY, func(data *netlink.AttributeEncoder) error {
					data.Bytes(unix.NFTA_DATA_VALUE, []byte(key))
					return nil
				})
				return nil
			})
		}
		return nil
	})
	encoded, err := attrs.Encode()

	const kind = unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_DELSETELEM
	subsystem := []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}
	return []netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: subsystem},
		{
			Header: netlink.Header{Type: kind, Flags: netlink.Request | netlink.Echo | netlink.Acknowledge},
			Data:   append([]byte{byte(t.Family), 0, 0, 0}, encoded...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: subsystem},
	}, err
}

// receiveEchoes reads up to the acknowledgement, which the kernel sends after them.
func (c *Conn) receiveEchoes(set string) (elements []Counted, err error) {
	for {
		replies, err := c.receive()
		if err != nil {
			return nil, err
		}
		for _, reply := range replies {
			if reply.Header.Type == unix.NLMSG_ERROR {
				if errno := unix.Errno(-binary.NativeEndian.Uint32(reply.Data)); errno != 0 {
					return nil, errno
				}
				return elements, nil
			}
			for _, attrs := range Attrs(reply.Data[headerLen:]).Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				elements = append(elements, decodeElement(set, attrs))
			}
		}
	}
}
