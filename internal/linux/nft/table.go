package nft

import (
	"math"
	"slices"
	"time"

	"github.com/google/nftables"
)

// TableID names a table.
type TableID struct {
	Family nftables.TableFamily
	Name   string
}

// Inet names a table of the inet family, which sees IPv4 and IPv6 packets.
func Inet(name string) TableID { return TableID{nftables.TableFamilyINet, name} }

// Bridge names a table of the bridge family, which sees the frames that enter a bridge.
func Bridge(name string) TableID { return TableID{nftables.TableFamilyBridge, name} }

// Table is all that a table should hold.
type Table struct {
	TableID
	Design Design
	// Elements may repeat a key. Each repeat is one more owner, and the first is written.
	Elements []Element
	// Timed are written only together with their set. They are never compared.
	Timed []Timed
	// Bulk names the sets that may be too large for every call to handle. Each of their elements has
	// one owner, so Owners leaves them out.
	Bulk []string
	// BulkAsFound has Compare neither read nor change the elements of those sets. Elements must have none of them.
	BulkAsFound bool
	// BulkOwner may name an owner of very many elements in any sets, who shares none. Owners leaves those out too.
	BulkOwner string
}

// Design is what a table's sets and chains are made from. It is plain data, so that
// reflect.DeepEqual can tell that two designs would build the same.
type Design interface {
	// Build is pure. It is called only when the kernel is compared, so it may be slow.
	Build() (Layout, error)
}

// Element is an element of a set or map. Key and Value are in the kernel's encoding.
type Element struct {
	Set, Key, Value string
	// Jump takes the place of Value in a map of verdicts. It names a chain.
	Jump string
	// Owner is written as the element's comment.
	Owner string
}

// Layout is a table without its elements.
type Layout struct {
	Sets   []*Set
	Chains []Chain
	// AsFound stands for whichever sets and chains the kernel has. Only the elements of such
	// a table are compared, and it is never created.
	AsFound bool
}

// Build makes a Layout its own Design.
func (l Layout) Build() (Layout, error) { return l, nil }

// Set is a set, or a map if it has a Value.
type Set struct {
	Name       string
	Key, Value nftables.SetDatatype
	// Counter makes each element count the packets that are looked up in it.
	Counter bool
	// Timeout is set if packets fill the set, up to Size elements, or if it takes Timed ones. Those are
	// never compared.
	Timeout time.Duration
	Size    uint32
	// Latch is for a set that notes what has held since the table was last out of work. It gets the
	// elements that are wanted, and keeps any others, until the table is found dormant or without rules.
	Latch bool
}

func (s *Set) holdsVerdicts() bool { return s.Value == nftables.TypeVerdict }

// Chain is a list of rules. A base chain has a Hook, and accepts what its rules leave open.
type Chain struct {
	Name  string
	Hook  *Hook
	Rules []Rule
	// StopsFirst is for a base chain that must never be at work without the others. When a table is
	// deleted or made dormant, the kernel unhooks its chains one by one, the oldest first. So such
	// chains are kept older than the other base chains.
	StopsFirst bool
}

// Hook is the place of a base chain in the packet's path.
type Hook struct {
	Type     nftables.ChainType
	At       nftables.ChainHook
	Priority nftables.ChainPriority
}

// The ends of a hook. Only the kernel's own last steps come after LastOfAll.
const (
	FirstOfAll nftables.ChainPriority = math.MinInt32
	LastOfAll  nftables.ChainPriority = math.MaxInt32 - 1
)

// FirstTranslation is the first priority that a chain of the type nat may have. Once a chain has translated
// a packet, the later ones do not see it.
const FirstTranslation nftables.ChainPriority = -199

// Rule is a rule of a Chain.
type Rule struct {
	Exprs Exprs
	// Comment is optional. If it is set, the kernel's rule must have it too.
	Comment string
	// Handle is set, in place of Exprs, for a rule of the kernel's that is to stay as it is.
	Handle uint64
}

func (r Rule) kept() bool { return r.Handle != 0 }

// place is what no two elements of a table in the kernel have in common.
type place struct{ set, key string }

func (e Element) place() place { return place{e.Set, e.Key} }

// counts reports whether Owners has the element.
func (t Table) counts(e Element) bool {
	isOfBulkOwner := t.BulkOwner != "" && e.Owner == t.BulkOwner
	return !isOfBulkOwner && !slices.Contains(t.Bulk, e.Set)
}
