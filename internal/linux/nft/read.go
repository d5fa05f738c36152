package nft

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// KernelTable is a table as the kernel has it. Its zero value is no table.
type KernelTable struct {
	Exists bool
	// Dormant means that packets meet none of its chains.
	Dormant bool
	// Rules holds the rules of each chain.
	Rules map[string][]KernelRule
	// Elements leaves out the sets that packets fill.
	Elements []Element

	sets, chains map[string]Attrs
}

// HasSet reports whether the table has a set of that name.
func (k KernelTable) HasSet(name string) bool { return k.sets[name] != nil }

// atWork reports whether packets meet any of the table's rules.
func (k KernelTable) atWork() bool {
	for _, rules := range k.Rules {
		if len(rules) > 0 {
			return !k.Dormant
		}
	}
	return false
}

// Read reads all of a table.
func (c *Conn) Read(ctx context.Context, t TableID) (KernelTable, error) {
	return c.read(ctx, t, readScope{})
}

// ReadParts reads only the sets and chains that a layout names. Unlike Read, it takes no
// longer on a host where other programs have thousands of chains.
func (c *Conn) ReadParts(ctx context.Context, t TableID, parts Layout) (KernelTable, error) {
	return c.read(ctx, t, readScope{parts: &parts})
}

// readScope says what to read of a table. The zero value is all of it.
type readScope struct {
	// parts, unless it is nil, names the only sets and chains to read.
	parts *Layout
	// unread names the sets whose elements are left out.
	unread []string
	// expected is the number of elements to make room for at once.
	expected int
}

func (c *Conn) read(ctx context.Context, t TableID, scope readScope) (KernelTable, error) {
	var k KernelTable
	found, err := c.table(ctx, t)
	if found != nil {
		k.Exists = true
		k.Dormant = found.Get(unix.NFTA_TABLE_FLAGS).Number()&unix.NFT_TABLE_F_DORMANT != 0
		err = c.readChains(ctx, t, scope.parts, &k)
	}
	if k.Exists && err == nil {
		k.Elements = slices.Grow(k.Elements, scope.expected)
		err = c.readSets(ctx, t, scope.parts, scope.unread, &k)
	}
	if err != nil {
		return KernelTable{}, fmt.Errorf("read nftables table %s: %w", t.Name, err)
	}
	return k, nil
}

func (c *Conn) readChains(ctx context.Context, t TableID, parts *Layout, into *KernelTable) error {
	chains, err := c.findChains(ctx, t, parts)
	if err != nil {
		return err
	}
	into.chains = map[string]Attrs{}
	into.Rules = map[string][]KernelRule{}
	for _, chain := range chains {
		const flags, anonymous = 10, 1 << 2 // NFTA_CHAIN_FLAGS, NFT_CHAIN_BINDING
		if chain.Get(flags).Number()&anonymous != 0 {
			continue // It is a part of one rule, and goes with that.
		}
		name := chain.Get(unix.NFTA_CHAIN_NAME).Text()
		into.chains[name] = chain
		into.Rules[name], err = c.Rules(ctx, t, name)
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) findChains(ctx context.Context, t TableID, parts *Layout) (chains []Attrs, err error) {
	if parts == nil {
		return c.chains(ctx, t)
	}
	for _, chain := range parts.Chains {
		found, err := c.Chain(ctx, t, chain.Name)
		if err != nil {
			return nil, err
		}
		if found != nil {
			chains = append(chains, found)
		}
	}
	return chains, nil
}

func (c *Conn) readSets(ctx context.Context, t TableID, parts *Layout, unread []string, into *KernelTable) error {
	into.sets = map[string]Attrs{}
	var filledByUs []string
	inTable := map[uint16]string{unix.NFTA_SET_TABLE: t.Name}
	err := c.each(ctx, request{kind: unix.NFT_MSG_GETSET, family: t.Family, names: inTable}, func(set Attrs) {
		name := set.Get(unix.NFTA_SET_NAME).Text()
		flags := set.Get(unix.NFTA_SET_FLAGS).Number()
		asked := parts == nil || slices.ContainsFunc(parts.Sets, func(s *Set) bool { return s.Name == name })
		if !asked || flags&unix.NFT_SET_ANONYMOUS != 0 {
			return
		}
		into.sets[name] = set
		if flags&unix.NFT_SET_EVAL == 0 && !slices.Contains(unread, name) {
			filledByUs = append(filledByUs, name)
		}
	})
	if err != nil {
		return err
	}
	for _, name := range filledByUs {
		err := c.eachElement(ctx, t, name, func(e Element, _ Attrs) { into.Elements = append(into.Elements, e) })
		if err != nil {
			return err
		}
	}
	return nil
}
