package nftables

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"strings"
	"syscall"

	nft "github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The queries in this file read no more of the ruleset than they name, and never
// start over because another program has committed a transaction.

// Attrs is a list of netlink attributes, as the kernel sent it.
type Attrs []byte

// All yields each attribute's type and value.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= unix.SizeofNlAttr; {
			size, kind := int(binary.NativeEndian.Uint16(rest)), binary.NativeEndian.Uint16(rest[2:])
			if size < unix.SizeofNlAttr || size > len(rest) || !yield(kind&^unix.NLA_F_NESTED, rest[unix.SizeofNlAttr:size]) {
				return
			}
			rest = rest[min(len(rest), (size+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1)):]
		}
	}
}

// Get returns the value of an attribute, or nil.
func (a Attrs) Get(kind uint16) Attrs {
	for found, value := range a.All() {
		if found == kind {
			return value
		}
	}
	return nil
}

// Text reads a value as a C string.
func (a Attrs) Text() string {
	text, _, _ := strings.Cut(string(a), "\x00")
	return text
}

// Number reads a value as an integer in network order.
func (a Attrs) Number() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}

// request asks for objects of one kind, such as NFT_MSG_GETRULE.
type request struct {
	kind   netlink.HeaderType
	family nft.TableFamily
	// names holds the attributes that select the objects.
	names map[uint16]string
	dump  bool
}

const headerLen = 4 // struct nfgenmsg

// query passes each object to visit, until that returns false. An object that does
// not exist is no error. unsure means that a transaction came just before the end of
// a dump, which may therefore lack its last objects.
func (c *Conn) query(ctx context.Context, r request, visit func(Attrs) bool) (unsure bool, err error) {
	if err := c.open(ctx); err != nil {
		return false, err
	}
	selection := netlink.NewAttributeEncoder()
	for kind, name := range r.names {
		selection.String(kind, name)
	}
	data, err := selection.Encode()
	if err != nil {
		return false, err
	}
	header := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | r.kind, Flags: netlink.Request}
	if r.dump {
		header.Flags |= netlink.Dump
	}
	_, err = c.socket.Send(netlink.Message{Header: header, Data: append([]byte{byte(r.family), 0, 0, 0}, data...)})
	for err == nil {
		var replies []syscall.NetlinkMessage
		replies, err = c.receive()
		for _, reply := range replies {
			switch {
			case reply.Header.Type == unix.NLMSG_DONE || reply.Header.Type == unix.NLMSG_ERROR:
				if errno := unix.Errno(-binary.NativeEndian.Uint32(reply.Data)); errno != 0 && errno != unix.ENOENT {
					return false, errno
				}
				return reply.Header.Flags&unix.NLM_F_DUMP_INTR != 0, nil
			case !r.dump:
				visit(reply.Data[headerLen:])
				return false, nil
			case !visit(reply.Data[headerLen:]):
				c.Close() // the only way to end a dump early
				return false, nil
			}
		}
	}
	c.Close()
	return false, errors.Join(err, context.Cause(ctx))
}

// get returns one object, or nil if it does not exist.
func (c *Conn) get(ctx context.Context, r request) (object Attrs, err error) {
	_, err = c.query(ctx, r, func(a Attrs) bool {
		object = a
		return true
	})
	return object, err
}

func (c *Conn) getTable(ctx context.Context, t *nft.Table) (Attrs, error) {
	return c.get(ctx, request{kind: unix.NFT_MSG_GETTABLE, family: t.Family, names: map[uint16]string{unix.NFTA_TABLE_NAME: t.Name}})
}

// Chain returns a chain's NFTA_CHAIN attributes, or nil if it does not exist.
func (c *Conn) Chain(ctx context.Context, t *nft.Table, name string) (Attrs, error) {
	names := map[uint16]string{unix.NFTA_CHAIN_TABLE: t.Name, unix.NFTA_CHAIN_NAME: name}
	return c.get(ctx, request{kind: unix.NFT_MSG_GETCHAIN, family: t.Family, names: names})
}

// ChainNames lists a table's chains. The kernel sends those of the whole family.
func (c *Conn) ChainNames(ctx context.Context, t *nft.Table) (names []string, err error) {
	_, err = c.query(ctx, request{kind: unix.NFT_MSG_GETCHAIN, family: t.Family, dump: true}, func(chain Attrs) bool {
		if chain.Get(unix.NFTA_CHAIN_TABLE).Text() == t.Name {
			names = append(names, chain.Get(unix.NFTA_CHAIN_NAME).Text())
		}
		return true
	})
	return names, err
}

// Size counts a family's chains and rules, and stops as soon as they exceed limit.
func (c *Conn) Size(ctx context.Context, family nft.TableFamily, limit int) (size int, err error) {
	for _, kind := range []netlink.HeaderType{unix.NFT_MSG_GETCHAIN, unix.NFT_MSG_GETRULE} {
		_, err = c.query(ctx, request{kind: kind, family: family, dump: true}, func(Attrs) bool {
			size++
			return size <= limit
		})
		if err != nil || size > limit {
			break
		}
	}
	return size, err
}

// KernelRule is a rule as the kernel has it.
type KernelRule struct {
	Handle  uint64
	Comment string
	Exprs   Attrs
}

// Rules returns a chain's rules, or none if it does not exist.
//
// The kernel resumes a long dump by counting, so an edit of the chain meanwhile
// makes it repeat or skip a rule. Each rule names its predecessor, which reveals a
// skip. Another pass then fetches what was missed, and puts it last.
func (c *Conn) Rules(ctx context.Context, t *nft.Table, chain string) (rules []KernelRule, err error) {
	const passes = 10
	names := map[uint16]string{unix.NFTA_RULE_TABLE: t.Name, unix.NFTA_RULE_CHAIN: chain}
	seen := map[uint64]bool{0: true} // the first rule's predecessor
	for range passes {
		complete := true
		unsure, err := c.query(ctx, request{kind: unix.NFT_MSG_GETRULE, family: t.Family, names: names, dump: true}, func(rule Attrs) bool {
			complete = complete && seen[rule.Get(unix.NFTA_RULE_POSITION).Number()]
			if handle := rule.Get(unix.NFTA_RULE_HANDLE).Number(); !seen[handle] {
				seen[handle] = true
				comment, _ := userdata.GetString(rule.Get(unix.NFTA_RULE_USERDATA), userdata.TypeComment)
				rules = append(rules, KernelRule{handle, comment, rule.Get(unix.NFTA_RULE_EXPRESSIONS)})
			}
			return true
		})
		if err != nil || (complete && !unsure) {
			return rules, err
		}
	}
	return nil, fmt.Errorf("chain %s of table %s changes too fast to be read", chain, t.Name)
}
