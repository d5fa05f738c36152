package nft

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// request asks for objects of one kind, such as NFT_MSG_GETRULE. It reads no more of the
// ruleset than it names, and never starts over because another program has made a transaction.
type request struct {
	kind   netlink.HeaderType
	family nftables.TableFamily
	// names holds the attributes that select the objects.
	names map[uint16]string
	dump  bool
}

const headerLen = 4 // struct nfgenmsg

func (r request) message() (netlink.Message, error) {
	selection := netlink.NewAttributeEncoder()
	for kind, name := range r.names {
		selection.String(kind, name)
	}
	data, err := selection.Encode()
	header := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | r.kind, Flags: netlink.Request}
	if r.dump {
		header.Flags |= netlink.Dump
	}
	return netlink.Message{Header: header, Data: append([]byte{byte(r.family), 0, 0, 0}, data...)}, err
}

// query passes each object to visit, until that returns false. An object that does
// not exist is no error. unsure means that a transaction came just before the end of
// a dump, which may therefore lack its last objects.
func (c *Conn) query(ctx context.Context, r request, visit func(Attrs) bool) (unsure bool, err error) {
	message, err := r.message()
	if err != nil {
		return false, err
	}
	if err := c.open(ctx); err != nil {
		return false, err
	}
	broken := func(err error) error {
		c.Close()
		return errors.Join(err, context.Cause(ctx))
	}
	if _, err := c.socket.Send(message); err != nil {
		return false, broken(err)
	}
	for {
		replies, err := c.receive()
		if err != nil {
			return false, broken(err)
		}
		for _, reply := range replies {
			if reply.Header.Type == unix.NLMSG_DONE || reply.Header.Type == unix.NLMSG_ERROR {
				return reply.Header.Flags&unix.NLM_F_DUMP_INTR != 0, errorIn(reply.Data)
			}
			more := visit(reply.Data[headerLen:])
			if !r.dump {
				return false, nil
			}
			if !more {
				c.Close() // There is no other way to end a dump early.
				return false, nil
			}
		}
	}
}

// errorIn returns the error in the last message of a reply, unless it is ENOENT.
func errorIn(data []byte) error {
	errno := unix.Errno(-binary.NativeEndian.Uint32(data))
	if errno == 0 || errno == unix.ENOENT {
		return nil
	}
	return errno
}

// get returns one object, or nil if it does not exist.
func (c *Conn) get(ctx context.Context, r request) (object Attrs, err error) {
	_, err = c.query(ctx, r, func(a Attrs) bool {
		object = a
		return true
	})
	return object, err
}

// each passes every object that r selects to visit.
func (c *Conn) each(ctx context.Context, r request, visit func(Attrs)) error {
	r.dump = true
	_, err := c.query(ctx, r, func(a Attrs) bool {
		visit(a)
		return true
	})
	return err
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

func (c *Conn) table(ctx context.Context, t TableID) (Attrs, error) {
	names := map[uint16]string{unix.NFTA_TABLE_NAME: t.Name}
	return c.get(ctx, request{kind: unix.NFT_MSG_GETTABLE, family: t.Family, names: names})
}

// Exists reports whether the kernel has a table.
func (c *Conn) Exists(ctx context.Context, t TableID) (bool, error) {
	found, err := c.table(ctx, t)
	return found != nil, err
}

// TableHandle returns the number of the inet table of that name, which no later table
// gets, or 0 if there is none.
func (c *Conn) TableHandle(name string) uint64 {
	const handle = 4 // NFTA_TABLE_HANDLE
	found, _ := c.table(context.Background(), Inet(name))
	return found.Get(handle).Number()
}

// Tables lists the inet and bridge tables whose names start with prefix.
func (c *Conn) Tables(ctx context.Context, prefix string) (tables []TableID, err error) {
	for _, family := range []nftables.TableFamily{nftables.TableFamilyINet, nftables.TableFamilyBridge} {
		err := c.each(ctx, request{kind: unix.NFT_MSG_GETTABLE, family: family}, func(table Attrs) {
			if name := table.Get(unix.NFTA_TABLE_NAME).Text(); strings.HasPrefix(name, prefix) {
				tables = append(tables, TableID{family, name})
			}
		})
		if err != nil {
			return nil, fmt.Errorf("list nftables tables: %w", err)
		}
	}
	return tables, nil
}

// Chain returns a chain's NFTA_CHAIN attributes, or nil if it does not exist.
func (c *Conn) Chain(ctx context.Context, t TableID, name string) (Attrs, error) {
	names := map[uint16]string{unix.NFTA_CHAIN_TABLE: t.Name, unix.NFTA_CHAIN_NAME: name}
	return c.get(ctx, request{kind: unix.NFT_MSG_GETCHAIN, family: t.Family, names: names})
}

// chains returns a table's chains. The kernel sends those of the whole family.
func (c *Conn) chains(ctx context.Context, t TableID) (chains []Attrs, err error) {
	err = c.each(ctx, request{kind: unix.NFT_MSG_GETCHAIN, family: t.Family}, func(chain Attrs) {
		if chain.Get(unix.NFTA_CHAIN_TABLE).Text() == t.Name {
			chains = append(chains, chain)
		}
	})
	return chains, err
}

// ChainNames lists a table's chains. It takes as long as listing those of the whole family.
func (c *Conn) ChainNames(ctx context.Context, t TableID) (names []string, err error) {
	chains, err := c.chains(ctx, t)
	for _, chain := range chains {
		names = append(names, chain.Get(unix.NFTA_CHAIN_NAME).Text())
	}
	return names, err
}

// Size counts a family's chains and rules, and stops as soon as they exceed limit.
func (c *Conn) Size(ctx context.Context, family nftables.TableFamily, limit int) (size int, err error) {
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
func (c *Conn) Rules(ctx context.Context, t TableID, chain string) (rules []KernelRule, err error) {
	const passes = 10
	names := map[uint16]string{unix.NFTA_RULE_TABLE: t.Name, unix.NFTA_RULE_CHAIN: chain}
	dump := request{kind: unix.NFT_MSG_GETRULE, family: t.Family, names: names, dump: true}
	seen := map[uint64]bool{0: true} // The first rule names 0 as its predecessor.
	for range passes {
		skipped := false
		unsure, err := c.query(ctx, dump, func(rule Attrs) bool {
			if predecessor := rule.Get(unix.NFTA_RULE_POSITION).Number(); !seen[predecessor] {
				skipped = true
			}
			if handle := rule.Get(unix.NFTA_RULE_HANDLE).Number(); !seen[handle] {
				seen[handle] = true
				comment, _ := userdata.GetString(rule.Get(unix.NFTA_RULE_USERDATA), userdata.TypeComment)
				rules = append(rules, KernelRule{handle, comment, rule.Get(unix.NFTA_RULE_EXPRESSIONS)})
			}
			return true
		})
		complete := !skipped && !unsure
		if err != nil || complete {
			return rules, err
		}
	}
	return nil, fmt.Errorf("chain %s of table %s changes too fast to be read", chain, t.Name)
}

// Counted is an element with what packets have done to it.
type Counted struct {
	Element
	Packets uint64
	// ExpiresMillis is the time that it has left, if its set has a timeout.
	ExpiresMillis uint64
}

// ReadSet returns a set's elements, or none if it does not exist.
func (c *Conn) ReadSet(ctx context.Context, t TableID, set string) (elements []Counted, err error) {
	err = c.eachElement(ctx, t, set, func(_ Element, attrs Attrs) { elements = append(elements, decodeElement(set, attrs)) })
	return elements, err
}

func decodeElement(set string, attrs Attrs) Counted {
	e := Element{Set: set}
	e.decode(attrs)
	return Counted{
		Element:       e,
		Packets:       attrs.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS).Number(),
		ExpiresMillis: attrs.Get(unix.NFTA_SET_ELEM_EXPIRATION).Number(),
	}
}

// eachElement passes each element of a set to visit once, with its NFTA_SET_ELEM attributes.
//
// The kernel resumes a long dump by counting, so it repeats some elements and skips
// others if it rehashes the set meanwhile. A dump with a repeat is made again.
func (c *Conn) eachElement(ctx context.Context, t TableID, set string, visit func(Element, Attrs)) (err error) {
	const passes = 4
	names := map[uint16]string{unix.NFTA_SET_ELEM_LIST_TABLE: t.Name, unix.NFTA_SET_ELEM_LIST_SET: set}
	lastSeenIn := map[string]int{}
	e := Element{Set: set}
	for pass := 1; pass <= passes; pass++ {
		repeated := false
		err = c.each(ctx, request{kind: unix.NFT_MSG_GETSETELEM, family: t.Family, names: names}, func(list Attrs) {
			for _, attrs := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				e.decode(attrs)
				switch lastSeenIn[e.Key] {
				case 0:
					visit(e, attrs)
				case pass:
					repeated = true
				}
				lastSeenIn[e.Key] = pass
			}
		})
		if err != nil || !repeated {
			break
		}
	}
	return err
}

// decode replaces all but the element's set. Thousands may have one owner, and then share its text.
func (e *Element) decode(attrs Attrs) {
	e.Key = attrs.data(unix.NFTA_SET_ELEM_KEY)
	e.Value = attrs.data(unix.NFTA_SET_ELEM_DATA)
	e.Jump = ""
	verdict := attrs.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VERDICT)
	if int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number()) == unix.NFT_JUMP {
		e.Jump = verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
	}
	comment := userdata.Get(attrs.Get(unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
	owner := bytes.TrimSuffix(comment, []byte{0})
	if string(owner) != e.Owner {
		e.Owner = string(owner)
	}
}
