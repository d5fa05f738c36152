package nft

import (
	"slices"

	"github.com/google/nftables"
)

// Builder puts a Layout together. Its zero value is an empty one.
type Builder struct {
	Layout Layout
	// chains holds the index of each chain in Layout.Chains.
	chains map[string]int
}

// AddRule appends to a chain the rule that consists of these parts.
type AddRule func(parts ...Exprs)

// Concat returns the type of a key or value that consists of these, one after the other.
func Concat(kinds ...nftables.SetDatatype) nftables.SetDatatype {
	if len(kinds) == 1 {
		return kinds[0]
	}
	return nftables.MustConcatSetType(kinds...)
}

// Set adds a set whose keys consist of these types.
func (b *Builder) Set(name string, kinds ...nftables.SetDatatype) *Set {
	set := &Set{Name: name, Key: Concat(kinds...)}
	b.Layout.Sets = append(b.Layout.Sets, set)
	return set
}

// HasChain reports whether the chain has been added.
func (b *Builder) HasChain(name string) bool {
	_, exists := b.chains[name]
	return exists
}

// Chain adds the chain unless it exists, and returns the way to give it rules.
func (b *Builder) Chain(name string) AddRule {
	if b.chains == nil {
		b.chains = map[string]int{}
	}
	if !b.HasChain(name) {
		b.chains[name] = len(b.Layout.Chains)
		b.Layout.Chains = append(b.Layout.Chains, Chain{Name: name})
	}
	return func(parts ...Exprs) {
		chain := &b.Layout.Chains[b.chains[name]]
		chain.Rules = append(chain.Rules, Rule{Exprs: slices.Concat(parts...)})
	}
}

// Hooked is Chain for a base chain that filters.
func (b *Builder) Hooked(name string, at *nftables.ChainHook, priority nftables.ChainPriority) AddRule {
	return b.base(name, Hook{nftables.ChainTypeFilter, *at, priority})
}

// StoppingFirst is Hooked for a chain that StopsFirst.
func (b *Builder) StoppingFirst(name string, at *nftables.ChainHook, priority nftables.ChainPriority) AddRule {
	rule := b.Hooked(name, at, priority)
	b.Layout.Chains[b.chains[name]].StopsFirst = true
	return rule
}

// Translating is Chain for a base chain that does NAT.
func (b *Builder) Translating(name string, at *nftables.ChainHook, priority nftables.ChainPriority) AddRule {
	return b.base(name, Hook{nftables.ChainTypeNAT, *at, priority})
}

func (b *Builder) base(name string, hook Hook) AddRule {
	rule := b.Chain(name)
	b.Layout.Chains[b.chains[name]].Hook = &hook
	return rule
}
