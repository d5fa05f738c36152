package tables

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// While the tables are gone, the kernel may go on tracking the connections that the guard drops. Two
// containers that both send can so make a forbidden one look established, and the tables would let it
// pass. So a table gives no pass mark until its gate is open, and one that comes back has it closed.
//
// The gate is a set in each table, which is open while it holds the key 0. It is a latch, which means that
// a comparison leaves its keys alone unless the table has been out of work. Any other key is a Ticket:
//
//	after                           the set holds     packets
//	the flush                       is gone           are dropped by the guard
//	the table is written again      nothing           are dropped by the guard
//	NewTicket, before the review    a random key      are dropped by the guard
//	Ticket.Open, after the review   0                 pass if the policy allows them
//
// A second flush during the review takes the random key away, so Open fails to swap it for 0.
const setGate = "gate"

func gateKey(value uint16) []nft.Element {
	return []nft.Element{{Set: setGate, Key: nft.Key(nft.Big16(value))}}
}

// gateSet has keys of two bytes. The kernel keeps those in a bitmap, where a lookup costs a packet next to nothing.
func (b *builder) gateSet() { b.Set(setGate, nftables.TypeEtherType).Latch = true }

// gateIsOpen looks up the key 0. A lookup's key must come from the packet, so it takes the packet's
// protocol with every bit cleared.
func gateIsOpen() nft.Exprs {
	return nft.In(setGate, nft.Meta(nftables.TypeEtherType, expr.MetaKeyPROTOCOL).Masked(nft.Big16(0)))
}

// Opened returns the tables with the gates of those that have this name open from the start.
func Opened(tables []nft.Table, name string) []nft.Table {
	tables = slices.Clone(tables)
	for i, table := range tables {
		if table.Name == name {
			tables[i].Elements = slices.Concat(table.Elements, gateKey(0))
		}
	}
	return tables
}

// IDs returns the tables that a realm has at least.
func IDs(realm spec.Realm) []nft.TableID {
	name := TableName(realm.File)
	if len(realm.Bridges) == 0 {
		return []nft.TableID{nft.Inet(name)}
	}
	return []nft.TableID{nft.Inet(name), nft.Bridge(name)}
}

// Closed returns those of the tables that give no pass marks.
func Closed(ctx context.Context, conn *nft.Conn, tables []nft.TableID) (closed []nft.TableID, err error) {
	for _, id := range tables {
		have, err := conn.ReadParts(ctx, id, nft.Layout{Sets: []*nft.Set{{Name: setGate}}})
		if err != nil {
			return nil, err
		}
		if have.Dormant || !slices.Contains(have.Elements, gateKey(0)[0]) {
			closed = append(closed, id)
		}
	}
	return closed, nil
}

// Ticket is the right to open some gates. It lapses if one of their tables is lost again, since
// a review that began before that proves nothing.
type Ticket struct {
	tables []nft.TableID
	number uint16
}

// NewTicket writes a ticket into the tables. If one of them is missing, the ticket has lapsed already.
func NewTicket(ctx context.Context, conn *nft.Conn, tables []nft.TableID) (Ticket, error) {
	t := Ticket{tables, 1 + rand.N[uint16](math.MaxUint16)} // It need only differ from other calls'.
	return t, t.write(ctx, conn, nil, gateKey(t.number))
}

// Open opens the gates. If the ticket has lapsed it does nothing, and whoever restores the tables opens them.
func (t Ticket) Open(ctx context.Context, conn *nft.Conn) error {
	return t.write(ctx, conn, gateKey(t.number), gateKey(0))
}

func (t Ticket) write(ctx context.Context, conn *nft.Conn, stale, missing []nft.Element) error {
	var differences []nft.Difference
	for _, id := range t.tables {
		differences = append(differences, nft.Difference{TableID: id, Stale: stale, Missing: missing})
	}
	return writeUnlessLost(ctx, conn, differences...)
}

// writeUnlessLost takes it for no error that something has just been flushed. The next call restores it.
func writeUnlessLost(ctx context.Context, conn *nft.Conn, differences ...nft.Difference) error {
	_, err := conn.Write(ctx, differences...)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// Rehook makes sure that a bridge's packets lose their pass mark before they are routed. Call it once the
// table's bridges exist.
//
// Such a packet comes to IP's prerouting hook twice: first from br_netfilter, within the bridge, and again
// when the bridge has handed it to the host. The guard stands between the two, so the mark must go the
// second time. But br_netfilter then skips all chains, by a hook of its own with the very first priority.
// Of the hooks that share a priority the newest runs first, and br_netfilter adds its own with the host's
// first bridge. So our chain must be younger than that.
func Rehook(ctx context.Context, conn *nft.Conn, table nft.Table) error {
	layout, err := table.Design.Build()
	if err != nil {
		return err
	}
	for _, chain := range layout.Chains {
		if chain.Name == chainUnmark {
			return writeUnlessLost(ctx, conn, nft.Renewal(table.TableID, chain))
		}
	}
	return nil
}
