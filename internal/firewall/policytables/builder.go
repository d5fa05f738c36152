package policytables

import (
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"

	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/model"
)

// builder puts one of a domain's tables together.
type builder struct {
	nftables.Table
	*layout
	domain model.Scope
	// chains holds the place of each in Table.Chains.
	chains map[string]int
}

func newBuilder(t *nft.Table, l *layout, domain model.Scope) *builder {
	return &builder{nftables.Table{Table: t}, l, domain, map[string]int{}}
}

func (b *builder) set(name string, kinds ...nft.SetDatatype) *nft.Set {
	set := &nft.Set{Table: b.Table.Table, Name: name, KeyType: kinds[0]}
	if len(kinds) > 1 {
		set.KeyType = nft.MustConcatSetType(kinds...)
	} else if kinds[0] == nft.TypeIFName {
		set.KeyByteOrder = binaryutil.NativeEndian // or nft shows the names as empty
	}
	b.Sets = append(b.Sets, set)
	return set
}

// chain returns a function that appends a rule to the chain, which it creates if need be.
func (b *builder) chain(name string) func(parts ...exprs) {
	at, exists := b.chains[name]
	if !exists {
		at, b.chains[name] = len(b.Chains), len(b.Chains)
		b.Chains = append(b.Chains, nftables.Chain{Chain: &nft.Chain{Table: b.Table.Table, Name: name}})
	}
	return func(parts ...exprs) { b.Chains[at].Rules = append(b.Chains[at].Rules, slices.Concat(parts...)) }
}

// hooked is chain for a base chain.
func (b *builder) hooked(name string, hook *nft.ChainHook, priority nft.ChainPriority) func(parts ...exprs) {
	rule := b.chain(name)
	c := b.Chains[b.chains[name]]
	c.Type, c.Hooknum, c.Priority, c.Policy = nft.ChainTypeFilter, hook, &priority, new(nft.ChainPolicyAccept)
	return rule
}

// drop is the only way to drop a packet, so that audit mode drops none.
func (b *builder) drop() exprs {
	if b.Audit {
		return accept()
	}
	return verdict(expr.VerdictDrop, "")
}
