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

// The library encodes two kinds of expression wrongly, so this file does that, and puts them into its batch.
//
//   - It sends a masquerade's ports without the flag NF_NAT_RANGE_PROTO_SPECIFIED. The kernel then takes the
//     rule, nft prints it as if it were right, and no port is ever changed.
//   - It gives a conntrack key's direction four bytes where the kernel wants one, or leaves it out.

// ownEncoding returns an expression's name and what writes its attributes, or nil if the library can be trusted.
func ownEncoding(e expr.Any) (name string, write func(*netlink.AttributeEncoder)) {
	if masq, isMasq := e.(*expr.Masq); isMasq && masq.ToPorts {
		return "masq", func(data *netlink.AttributeEncoder) {
			data.Uint32(unix.NFTA_MASQ_FLAGS, unix.NF_NAT_RANGE_PROTO_SPECIFIED)
			data.Uint32(unix.NFTA_MASQ_REG_PROTO_MIN, masq.RegProtoMin)
			data.Uint32(unix.NFTA_MASQ_REG_PROTO_MAX, masq.RegProtoMax)
		}
	}
	if ct, isCt := e.(*expr.Ct); isCt && slices.Contains(keysWithDirection, ct.Key) {
		return "ct", func(data *netlink.AttributeEncoder) {
			data.Uint32(unix.NFTA_CT_KEY, uint32(ct.Key))
			data.Uint32(unix.NFTA_CT_DREG, ct.Register)
			data.Uint8(unix.NFTA_CT_DIRECTION, uint8(ct.Direction))
		}
	}
	return "", nil
}

var keysWithDirection = []expr.CtKey{
	expr.CtKeySRC, expr.CtKeyDST, expr.CtKeyPROTOSRC, expr.CtKeyPROTODST,
	unix.NFT_CT_SRC_IP, unix.NFT_CT_DST_IP, unix.NFT_CT_SRC_IP6, unix.NFT_CT_DST_IP6,
}

func needsOwnEncoding(e expr.Any) bool {
	_, write := ownEncoding(e)
	return write != nil
}

// encodeExpr is expr.Marshal without those faults.
func encodeExpr(family nftables.TableFamily, e expr.Any) ([]byte, error) {
	name, write := ownEncoding(e)
	if write == nil {
		return expr.Marshal(byte(family), e)
	}
	attrs := netlink.NewAttributeEncoder()
	attrs.ByteOrder = binary.BigEndian
	attrs.String(unix.NFTA_EXPR_NAME, name)
	attrs.Nested(unix.NFTA_EXPR_DATA, func(data *netlink.AttributeEncoder) error {
		write(data)
		return nil
	})
	return attrs.Encode()
}

// queueRule has add, which is a method of the batch, queue a rule. If the rule has such an expression, its
// message then gets a second list of expressions. Of two attributes of one type the kernel takes the last.
func queueRule(batch *nftables.Conn, add func(*nftables.Rule) *nftables.Rule, rule *nftables.Rule) error {
	add(rule)
	if !slices.ContainsFunc(rule.Exprs, needsOwnEncoding) {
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
