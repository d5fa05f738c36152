package nftexpr

import (
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/binaryutil"

	"nomad-bridge-cni/internal/host/firewall/nftables"
)

// Builder puts a table together.
type Builder struct {
	nftables.Table
	// chains holds the place of each in Table.Chains.
	chains map[string]int
}

// NewBuilder starts with an empty table.
func NewBuilder(t *nft.Table) *Builder { return &Builder{nftables.Table{Table: t}, map[string]int{}} }

// Set adds a set whose keys are these types, one after the other.
func (b *Builder) Set(name string, kinds ...nft.SetDatatype) *nft.Set {
	set := &nft.Set{Table: b.Table.Table, Name: name, KeyType: kinds[0]}
	if len(kinds) > 1 {
		set.KeyType = nft.MustConcatSetType(kinds...)
	} else if kinds[0] == nft.TypeIFName {
		set.KeyByteOrder = binaryutil.NativeEndian // or nft shows the names as empty
	}
	b.Sets = append(b.Sets, set)
	return set
}

// HasChain reports whether the chain has been added.
func (b *Builder) HasChain(name string) bool {
	_, exists := b.chains[name]
	return exists
}

// Chain returns a function that appends a rule to the chain, which it creates if need be.
func (b *Builder) Chain(name string) func(parts ...Exprs) {
	at, exists := b.chains[name]
	if !exists {
		at, b.chains[name] = len(b.Chains), len(b.Chains)
		b.Chains = append(b.Chains, nftables.Chain{Chain: &nft.Chain{Table: b.Table.Table, Name: name}})
	}
	return func(parts ...Exprs) { b.Chains[at].Rules = append(b.Chains[at].Rules, slices.Concat(parts...)) }
}

// Hooked is Chain for a base chain that filters.
func (b *Builder) Hooked(name string, hook *nft.ChainHook, priority nft.ChainPriority) func(parts ...Exprs) {
	return b.base(name, nft.ChainTypeFilter, hook, priority)
}

// Translating is Chain for a base chain that does NAT.
func (b *Builder) Translating(name string, hook *nft.ChainHook, priority nft.ChainPriority) func(parts ...Exprs) {
	return b.base(name, nft.ChainTypeNAT, hook, priority)
}

func (b *Builder) base(name string, kind nft.ChainType, hook *nft.ChainHook, priority nft.ChainPriority) func(parts ...Exprs) {
	rule := b.Chain(name)
	c := b.Chains[b.chains[name]]
	c.Type, c.Hooknum, c.Priority, c.Policy = kind, hook, &priority, new(nft.ChainPolicyAccept)
	return rule
}
