package nft

import (
	"encoding/binary"
	"reflect"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The library sends a masquerade's ports without the flag NF_NAT_RANGE_PROTO_SPECIFIED, and has no way
// to add it. The kernel then takes the rule, nft prints it as if it were right, and no port is ever
// changed. So this file encodes that one expression, and puts it into the library's batch.

func masqueradesToPorts(e expr.Any) bool {
	masq, isMasq := e.(*expr.Masq)
	return isMasq && masq.ToPorts
}

// encodeExpr is expr.Marshal with that flag.
func encodeExpr(family nftables.TableFamily, e expr.Any) ([]byte, error) {
	if !masqueradesToPorts(e) {
		return expr.Marshal(byte(family), e)
	}
	masq := e.(*expr.Masq)
	attrs := netlink.NewAttributeEncoder()
	attrs.ByteOrder = binary.BigEndian
	attrs.String(unix.NFTA_EXPR_NAME, "masq")
	attrs.Nested(unix.NFTA_EXPR_DATA, func(data *netlink.AttributeEncoder) error {
		data.Uint32(unix.NFTA_MASQ_FLAGS, unix.NF_NAT_RANGE_PROTO_SPECIFIED)
		data.Uint32(unix.NFTA_MASQ_REG_PROTO_MIN, masq.RegProtoMin)
		data.Uint32(unix.NFTA_MASQ_REG_PROTO_MAX, masq.RegProtoMax)
		return nil
	})
	return attrs.Encode()
}

// queueRule has add, which is a method of the batch, queue a rule. If the rule masquerades to ports, its
// message then gets a second list of expressions. Of two attributes of one type the kernel takes the last.
func queueRule(batch *nftables.Conn, add func(*nftables.Rule) *nftables.Rule, rule *nftables.Rule) error {
	add(rule)
	if !slices.ContainsFunc(rule.Exprs, masqueradesToPorts) {
		return nil
	}

	attrs := netlink.NewAttributeEncoder()
	attrs.Nested(unix.NFTA_RULE_EXPRESSIONS, func(list *netlink.AttributeEncoder) error {
		for _, e := range rule.Exprs {
			list.Do(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, func() ([]byte, error) { return encodeExpr(rule.Table.Family, e) })
		}
		return nil
	})
	encoded, err := attrs.Encode()
	messages := queuedMessages(batch)
	last := &messages[len(messages)-1]
	last.Data = append(last.Data, encoded...)
	return err
}

// queuedMessages returns the batch's own slice, which the library does not export.
func queuedMessages(batch *nftables.Conn) []netlink.Message {
	field := reflect.ValueOf(batch).Elem().FieldByName("messages")
	return *(*[]netlink.Message)(field.Addr().UnsafePointer())
}
