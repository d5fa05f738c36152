package nftables

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"
)

// Table describes a whole table, for a package that brings its own.
type Table struct {
	*nft.Table
	// Sets that are Dynamic are filled by packets, and their elements are left alone.
	Sets     []*nft.Set
	Chains   []Chain
	Elements []Element
}

// Chain is a chain of a Table.
type Chain struct {
	*nft.Chain
	Rules [][]expr.Any
}

// Element is an element of a set or map. Key and Value are in the kernel's encoding.
type Element struct {
	Set, Key, Value string
	// Owner is its comment.
	Owner string
}

// Counted is an element with what packets have done to it.
type Counted struct {
	Element
	Packets uint64
	// ExpiresMillis is the time that it has left, if its set has a timeout.
	ExpiresMillis uint64
}

// KernelTable is a table as the kernel has it. Its zero value is no table.
type KernelTable struct {
	Elements []Element

	exists, dormant bool
	sets, chains    map[string]Attrs
	rules           map[string][]KernelRule
}

// Exists reports whether the kernel has the table.
func (k KernelTable) Exists() bool { return k.exists }

// HasSet reports whether the table has a set of that name.
func (k KernelTable) HasSet(name string) bool { return k.sets[name] != nil }

// HasSets reports whether the kernel has a set for each name in want.
func (k KernelTable) HasSets(want Table) bool {
	return !slices.ContainsFunc(want.Sets, func(s *nft.Set) bool { return k.sets[s.Name] == nil })
}

// Tables lists the tables of some families.
func (c *Conn) Tables(ctx context.Context, families ...nft.TableFamily) (tables []*nft.Table, err error) {
	for _, family := range families {
		_, err := c.query(ctx, request{kind: unix.NFT_MSG_GETTABLE, family: family, dump: true}, func(table Attrs) bool {
			tables = append(tables, &nft.Table{Name: table.Get(unix.NFTA_TABLE_NAME).Text(), Family: family})
			return true
		})
		if err != nil {
			return nil, err
		}
	}
	return tables, nil
}

// ReadTable reads all of a table.
func (c *Conn) ReadTable(ctx context.Context, t *nft.Table) (k KernelTable, err error) {
	found, err := c.getTable(ctx, t)
	if found == nil {
		return k, err
	}
	k = KernelTable{
		exists: true, dormant: found.Get(unix.NFTA_TABLE_FLAGS).Number()&unix.NFT_TABLE_F_DORMANT != 0,
		sets: map[string]Attrs{}, chains: map[string]Attrs{}, rules: map[string][]KernelRule{},
	}
	_, chainsErr := c.query(ctx, request{kind: unix.NFT_MSG_GETCHAIN, family: t.Family, dump: true}, func(chain Attrs) bool {
		if chain.Get(unix.NFTA_CHAIN_TABLE).Text() == t.Name {
			k.chains[chain.Get(unix.NFTA_CHAIN_NAME).Text()] = chain
		}
		return true
	})
	inTable := map[uint16]string{unix.NFTA_SET_TABLE: t.Name}
	_, setsErr := c.query(ctx, request{kind: unix.NFT_MSG_GETSET, family: t.Family, names: inTable, dump: true}, func(set Attrs) bool {
		if set.Get(unix.NFTA_SET_FLAGS).Number()&unix.NFT_SET_ANONYMOUS == 0 {
			k.sets[set.Get(unix.NFTA_SET_NAME).Text()] = set
		}
		return true
	})
	if err := errors.Join(chainsErr, setsErr); err != nil {
		return k, err
	}
	for name := range k.chains {
		if k.rules[name], err = c.Rules(ctx, t, name); err != nil {
			return k, err
		}
	}
	for name, set := range k.sets {
		if set.Get(unix.NFTA_SET_FLAGS).Number()&unix.NFT_SET_EVAL != 0 {
			continue
		}
		elements, err := c.ReadSet(ctx, t, name)
		if err != nil {
			return k, err
		}
		for _, e := range elements {
			k.Elements = append(k.Elements, e.Element)
		}
	}
	return k, nil
}

// ReadSet returns a set's elements, or none if it does not exist.
//
// The kernel resumes a long dump by counting, so it repeats some elements and skips
// others if it rehashes the set meanwhile. A dump with a repeat is made again.
func (c *Conn) ReadSet(ctx context.Context, t *nft.Table, set string) (elements []Counted, err error) {
	const passes = 4
	names := map[uint16]string{unix.NFTA_SET_ELEM_LIST_TABLE: t.Name, unix.NFTA_SET_ELEM_LIST_SET: set}
	all := map[string]bool{}
	for pass, repeats := 0, true; pass < passes && repeats && err == nil; pass++ {
		seen := map[string]bool{}
		repeats = false
		_, err = c.query(ctx, request{kind: unix.NFT_MSG_GETSETELEM, family: t.Family, names: names, dump: true}, func(list Attrs) bool {
			for _, attrs := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				e := decodeElement(set, attrs)
				if repeats = repeats || seen[e.Key]; !all[e.Key] {
					elements = append(elements, e)
				}
				seen[e.Key], all[e.Key] = true, true
			}
			return true
		})
	}
	return elements, err
}

func decodeElement(set string, attrs Attrs) Counted {
	value := func(kind uint16) string { return string(attrs.Get(kind).Get(unix.NFTA_DATA_VALUE)) }
	owner, _ := userdata.GetString(attrs.Get(unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
	return Counted{
		Element:       Element{set, value(unix.NFTA_SET_ELEM_KEY), value(unix.NFTA_SET_ELEM_DATA), owner},
		Packets:       attrs.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS).Number(),
		ExpiresMillis: attrs.Get(unix.NFTA_SET_ELEM_EXPIRATION).Number(),
	}
}

// Difference is what it takes to make a kernel's table match a Table.
type Difference struct {
	// Rebuilt means that the table is missing, or cannot be mended in place.
	Rebuilt bool
	// Stale and Missing are elements. Those of a set that goes are not listed.
	Stale, Missing []Element

	table     *nft.Table
	drop      bool
	addSets   []*nft.Set
	addChains []*nft.Chain
	// refill are the chains whose rules are all to be written anew.
	refill             []Chain
	delSets, delChains []string
}

// Rewritten reports whether more than elements differ.
func (d Difference) Rewritten() bool {
	return d.drop || len(d.addSets)+len(d.addChains)+len(d.refill)+len(d.delSets)+len(d.delChains) > 0
}

// Empty reports whether nothing differs.
func (d Difference) Empty() bool { return !d.Rewritten() && len(d.Stale)+len(d.Missing) == 0 }

// Deletion removes a table.
func Deletion(t *nft.Table) Difference { return Difference{table: t, drop: true} }

// ElementChange replaces some elements of a table by others.
func ElementChange(t *nft.Table, before, after []Element) Difference {
	return Difference{table: t, Stale: without(before, after), Missing: without(after, before)}
}

func without(list, other []Element) []Element {
	omit := make(map[Element]bool, len(other))
	for _, e := range other {
		omit[e] = true
	}
	return slices.DeleteFunc(slices.Clone(list), func(e Element) bool { return omit[e] })
}

// DifferenceFrom leaves alone whatever is in order, so that counters keep their values
// and packets never meet a table in the making.
func (t Table) DifferenceFrom(have KernelTable) Difference {
	drop := have.dormant || slices.ContainsFunc(t.Sets, have.misshapenSet) || slices.ContainsFunc(t.Chains, have.misshapenChain)
	if drop {
		have = KernelTable{}
	}
	sets, chains := map[string]bool{}, map[string]bool{}
	for _, set := range t.Sets {
		sets[set.Name] = true
	}
	d := ElementChange(t.Table, slices.DeleteFunc(slices.Clone(have.Elements), func(e Element) bool { return !sets[e.Set] }), t.Elements)
	d.drop, d.Rebuilt = drop, !have.exists
	d.addSets = slices.DeleteFunc(slices.Clone(t.Sets), func(s *nft.Set) bool { return have.sets[s.Name] != nil })
	for _, c := range t.Chains {
		if chains[c.Name] = true; have.chains[c.Name] == nil {
			d.addChains = append(d.addChains, c.Chain)
		}
		if !slices.EqualFunc(c.Rules, have.rules[c.Name], func(rule []expr.Any, found KernelRule) bool { return found.is(t.Table, rule) }) {
			d.refill = append(d.refill, c)
		}
	}
	for name := range have.sets {
		if !sets[name] {
			d.delSets = append(d.delSets, name)
		}
	}
	for name := range have.chains {
		if !chains[name] {
			d.delChains = append(d.delChains, name)
		}
	}
	return d
}

func (k KernelTable) misshapenSet(want *nft.Set) bool {
	have := k.sets[want.Name]
	return have != nil && (have.Get(unix.NFTA_SET_KEY_LEN).Number() != uint64(want.KeyType.Bytes) ||
		have.Get(unix.NFTA_SET_DATA_LEN).Number() != uint64(want.DataType.Bytes))
}

func (k KernelTable) misshapenChain(want Chain) bool {
	have := k.chains[want.Name]
	if have == nil || want.Hooknum == nil {
		return have.Get(unix.NFTA_CHAIN_HOOK) != nil
	}
	return !(chain{Chain: want.Chain}).hookedAs(have) || have.Get(unix.NFTA_CHAIN_POLICY).Number() != uint64(nft.ChainPolicyAccept)
}

// is goes by the comment, and by which expressions read the packet: nft keeps the comment of a saved
// rule, but may load another match in place of one that it took to be implied.
func (k KernelRule) is(t *nft.Table, rule []expr.Any) bool {
	rest := rule
	for _, have := range k.Exprs.All() {
		if len(rest) == 0 {
			return false
		}
		if _, payload := rest[0].(*expr.Payload); payload != (have.Get(unix.NFTA_EXPR_NAME).Text() == "payload") {
			return false
		}
		rest = rest[1:]
	}
	return len(rest) == 0 && k.Comment == checksum(t, rule)
}

// checksum becomes the rule's comment.
func checksum(t *nft.Table, rule []expr.Any) string {
	sum := crc32.NewIEEE()
	for _, e := range rule {
		data, _ := expr.Marshal(byte(t.Family), e) // sending the rule reports any error
		sum.Write(data)
	}
	return fmt.Sprintf("%08x", sum.Sum32())
}

// Mend ends the differences in one transaction, and returns 1 if that took one.
func (c *Conn) Mend(ctx context.Context, differences ...Difference) (commits uint32, err error) {
	if !slices.ContainsFunc(differences, func(d Difference) bool { return !d.Empty() }) {
		return 0, nil
	}
	if err := c.open(ctx); err != nil {
		return 0, err
	}
	for _, d := range differences {
		if err := c.queueDifference(d); err != nil {
			c.Close()
			return 0, err
		}
	}
	return 1, c.commit(ctx)
}

func (c *Conn) queueDifference(d Difference) (err error) {
	t := d.table
	if d.drop {
		c.nft.DelTable(t)
	}
	if d.Rebuilt {
		c.nft.AddTable(t)
	}
	for _, set := range d.addSets {
		err = errors.Join(err, c.nft.AddSet(set, nil))
	}
	for _, chain := range d.addChains {
		c.nft.AddChain(chain)
	}
	for _, chain := range d.refill {
		c.nft.FlushChain(chain.Chain)
		for _, rule := range chain.Rules {
			c.nft.AddRule(&nft.Rule{Table: t, Chain: chain.Chain, Exprs: rule, UserData: userdata.AppendString(nil, userdata.TypeComment, checksum(t, rule))})
		}
	}
	// Nothing can be deleted while a rule refers to it.
	for _, name := range d.delChains {
		c.nft.FlushChain(&nft.Chain{Table: t, Name: name})
	}
	for _, name := range d.delChains {
		c.nft.DelChain(&nft.Chain{Table: t, Name: name})
	}
	for _, name := range d.delSets {
		c.nft.DelSet(&nft.Set{Table: t, Name: name})
	}
	return errors.Join(err, sendElements(t, d.Stale, c.nft.SetDeleteElements), sendElements(t, d.Missing, c.nft.SetAddElements))
}

func sendElements(t *nft.Table, elements []Element, send func(*nft.Set, []nft.SetElement) error) (err error) {
	bySet := map[string][]nft.SetElement{}
	for _, e := range elements {
		bySet[e.Set] = append(bySet[e.Set], nft.SetElement{Key: []byte(e.Key), Val: []byte(e.Value), Comment: e.Owner})
	}
	for name, list := range bySet {
		for part := range slices.Chunk(list, elementsPerMessage) {
			err = errors.Join(err, send(&nft.Set{Table: t, Name: name}, part))
		}
	}
	return err
}
