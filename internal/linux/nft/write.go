package nft

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
)

// elementsPerMessage keeps each list below netlink's 16-bit attribute length,
// beyond which the library silently truncates it.
const elementsPerMessage = 512

// Write applies the differences in one transaction, so packets never meet a table in the making.
// It returns by how much the kernel's Generation has grown, which is 0 if nothing differs.
//
// A dormant table takes a second transaction, because the kernel refuses to add a chain in
// the one that activates its table.
func (c *Conn) Write(ctx context.Context, differences ...Difference) (commits uint32, err error) {
	var changes, activations []Difference
	for _, d := range differences {
		if d.activate {
			activations = append(activations, Difference{TableID: d.TableID, create: true}) // This clears its flags.
		}
		if d.hasChanges() {
			changes = append(changes, d)
		}
	}
	for _, transaction := range [][]Difference{changes, activations} {
		if len(transaction) == 0 {
			continue
		}
		if err := c.transact(ctx, transaction); err != nil {
			return commits, err
		}
		commits++
	}
	return commits, nil
}

// transact makes one transaction. A connection that has failed keeps its error and unread
// acknowledgements, so it is closed.
func (c *Conn) transact(ctx context.Context, differences []Difference) error {
	if err := c.open(ctx); err != nil {
		return err
	}
	for _, d := range differences {
		if err := d.queue(c.batch); err != nil {
			c.Close()
			return err
		}
	}
	if err := c.batch.Flush(); err != nil {
		c.Close()
		return errors.Join(fmt.Errorf("nftables transaction: %w", explainOverflow(err)), context.Cause(ctx))
	}
	return nil
}

// hasChanges reports whether queue would add anything to a batch.
func (d Difference) hasChanges() bool {
	d.Rebuilt = d.create || len(d.addChains) > 0 // Activation is no part of it.
	return !d.Empty()
}

// DeleteChains deletes chains of any table in one transaction. jumps holds the handles of the
// rules that lead to them, by the chain that those are in.
func (c *Conn) DeleteChains(ctx context.Context, t TableID, names []string, jumps map[string][]uint64) error {
	_, err := c.Write(ctx, Difference{TableID: t, deleteRules: jumps, deleteChains: names})
	return err
}

func (t TableID) object() *nftables.Table { return &nftables.Table{Family: t.Family, Name: t.Name} }

// queue adds a set or chain before anything refers to it, and deletes one only after nothing does.
func (d Difference) queue(batch *nftables.Conn) (err error) {
	table := d.object()
	if d.Deleted || d.replace {
		batch.DelTable(table)
	}
	if d.create {
		batch.AddTable(table)
	}
	for _, set := range d.addSets {
		err = errors.Join(err, batch.AddSet(set.object(table), nil))
	}
	for _, name := range d.renewed {
		batch.FlushChain(&nftables.Chain{Table: table, Name: name})
		batch.DelChain(&nftables.Chain{Table: table, Name: name})
	}
	for _, chain := range d.addChains {
		batch.AddChain(chain.object(table))
	}
	for _, chain := range d.Chains {
		err = errors.Join(err, chain.queue(batch, table))
	}
	for name, handles := range d.deleteRules {
		err = errors.Join(err, queueRuleDeletions(batch, &nftables.Chain{Table: table, Name: name}, handles))
	}
	// A key that changes hands must be free first, and so must a chain that an element leads to.
	err = errors.Join(err, queueElements(table, d.Stale, batch.SetDeleteElements))
	for _, name := range d.deleteChains {
		batch.FlushChain(&nftables.Chain{Table: table, Name: name})
	}
	for _, name := range d.deleteSets {
		batch.DelSet(&nftables.Set{Table: table, Name: name})
	}
	for _, name := range d.deleteChains {
		batch.DelChain(&nftables.Chain{Table: table, Name: name})
	}
	err = errors.Join(err, d.queueTimed(batch))
	return errors.Join(err, queueElements(table, d.Missing, batch.SetAddElements))
}

// queue writes the chain's rules around those that are kept, which stay in place.
func (c ChainDifference) queue(batch *nftables.Conn, table *nftables.Table) error {
	chain := c.object(table)
	if !slices.ContainsFunc(c.Rules, Rule.kept) {
		batch.FlushChain(chain)
	} else if err := queueRuleDeletions(batch, chain, c.Replaced); err != nil {
		return err
	}
	var err error
	var waiting []*nftables.Rule
	for _, rule := range c.Rules {
		if !rule.kept() {
			waiting = append(waiting, rule.object(chain))
			continue
		}
		for _, earlier := range waiting {
			earlier.Position = rule.Handle
			err = errors.Join(err, queueRule(batch, batch.InsertRule, earlier))
		}
		waiting = nil
	}
	for _, last := range waiting {
		err = errors.Join(err, queueRule(batch, batch.AddRule, last))
	}
	return err
}

func queueRuleDeletions(batch *nftables.Conn, chain *nftables.Chain, handles []uint64) (err error) {
	for _, handle := range handles {
		err = errors.Join(err, batch.DelRule(&nftables.Rule{Table: chain.Table, Chain: chain, Handle: handle}))
	}
	return err
}

// queueElements converts one message's worth at a time, since the library's elements are large.
func queueElements(table *nftables.Table, elements []Element, queue elementQueue) (err error) {
	var objects []nftables.SetElement
	for name, positions := range positionsBySet(elements) {
		for part := range slices.Chunk(positions, elementsPerMessage) {
			objects = objects[:0]
			for _, at := range part {
				objects = append(objects, elements[at].object())
			}
			err = errors.Join(err, queue(&nftables.Set{Table: table, Name: name}, objects))
		}
	}
	return err
}

// elementQueue adds some elements of a set to a batch, to be added or deleted.
type elementQueue func(*nftables.Set, []nftables.SetElement) error

func queueBySet(table *nftables.Table, bySet map[string][]nftables.SetElement, queue elementQueue) (err error) {
	for name, list := range bySet {
		for part := range slices.Chunk(list, elementsPerMessage) {
			// HasTimeout only makes the library send the timeouts of the elements that have one.
			err = errors.Join(err, queue(&nftables.Set{Table: table, Name: name, HasTimeout: true}, part))
		}
	}
	return err
}

func (e Element) object() nftables.SetElement {
	element := nftables.SetElement{Key: []byte(e.Key), Val: []byte(e.Value), Comment: e.Owner}
	if e.Jump != "" {
		element.VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: e.Jump}
	}
	return element
}

func (s *Set) object(table *nftables.Table) *nftables.Set {
	set := &nftables.Set{
		Table: table, Name: s.Name, KeyType: s.Key, Counter: s.Counter,
		IsMap: s.Value.Bytes > 0 || s.holdsVerdicts(), DataType: s.Value,
		Dynamic: s.Timeout > 0, HasTimeout: s.Timeout > 0, Timeout: s.Timeout, Size: s.Size,
	}
	if s.Key == nftables.TypeIFName || s.Key == nftables.TypeMark {
		set.KeyByteOrder = binaryutil.NativeEndian // Otherwise nft shows the names as empty, and swaps a mark's bytes.
	}
	return set
}

func (c Chain) object(table *nftables.Table) *nftables.Chain {
	chain := &nftables.Chain{Table: table, Name: c.Name}
	if c.Hook != nil {
		chain.Type = c.Hook.Type
		chain.Hooknum = &c.Hook.At
		chain.Priority = &c.Hook.Priority
		chain.Policy = new(nftables.ChainPolicyAccept)
	}
	return chain
}

func (r Rule) object(chain *nftables.Chain) *nftables.Rule {
	rule := &nftables.Rule{Table: chain.Table, Chain: chain, Exprs: r.Exprs}
	if r.Comment != "" {
		rule.UserData = userdata.AppendString(nil, userdata.TypeComment, r.Comment)
	}
	return rule
}
