package nftables

import (
	"context"
	"slices"

	nft "github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// listing is our table as the kernel has it. Its zero value is no table.
type listing struct {
	exists bool
	// inactive means that the table is dormant.
	inactive bool
	// misshapen means that a chain or map has one of our names but another type.
	misshapen bool
	// rules has an entry for each chain that exists.
	rules map[string][]KernelRule
	// dropping are the chains whose policy is not to accept.
	dropping []string
	maps     []portMap
	elements elements
}

// whole reports whether the table lacks nothing but, perhaps, rules and elements.
func (l listing) whole() bool {
	return !l.inactive && !l.misshapen && len(l.dropping) == 0 && len(l.rules) == len(chains) && len(l.maps) == len(portMaps)
}

func (c *Conn) list(ctx context.Context) (listing, error) {
	found, err := c.getTable(ctx, table)
	if found == nil {
		return listing{}, err
	}
	l := listing{
		exists: true, inactive: found.Get(unix.NFTA_TABLE_FLAGS).Number()&unix.NFT_TABLE_F_DORMANT != 0,
		rules: map[string][]KernelRule{}, elements: elements{},
	}
	if err := c.listChains(ctx, &l); err != nil {
		return l, err
	}
	return l, c.listMaps(&l)
}

func (c *Conn) listChains(ctx context.Context, l *listing) error {
	for _, chain := range chains {
		found, err := c.Chain(ctx, table, chain.Name)
		if found != nil {
			l.misshapen = l.misshapen || !chain.hookedAs(found)
			if found.Get(unix.NFTA_CHAIN_POLICY).Number() != uint64(nft.ChainPolicyAccept) {
				l.dropping = append(l.dropping, chain.Name)
			}
			l.rules[chain.Name], err = c.Rules(ctx, table, chain.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) listMaps(l *listing) error {
	sets, err := c.nft.GetSets(table)
	if err != nil {
		return err
	}
	for _, m := range portMaps {
		at := slices.IndexFunc(sets, func(s *nft.Set) bool { return s.Name == m.name })
		if at < 0 {
			continue
		}
		have, want := sets[at], m.set()
		l.maps = append(l.maps, m)
		l.misshapen = l.misshapen || have.KeyType.Bytes != want.KeyType.Bytes || have.DataType.Bytes != want.DataType.Bytes
		found, err := c.nft.GetSetElements(want)
		if err != nil {
			return err
		}
		for _, element := range found {
			socket, to, ok := m.decode(element)
			if l.misshapen = l.misshapen || !ok; ok {
				l.elements[socket] = to
			}
		}
	}
	return nil
}
