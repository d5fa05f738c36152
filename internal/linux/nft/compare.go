package nft

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// Compare reads the kernel, and returns a Difference for each wanted table. Before those comes
// a deletion for each other table whose name starts with prefix, unless prefix is empty.
// A kernel without nftables is no error if nothing is wanted.
func (c *Conn) Compare(ctx context.Context, prefix string, want []Table) ([]Difference, error) {
	differences, err := c.deletions(ctx, prefix, want)
	if len(want) == 0 && Absent(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	for _, table := range want {
		scope := readScope{expected: len(table.Elements)}
		if table.BulkAsFound {
			scope.unread = table.Bulk
		}
		have, err := c.read(ctx, table.TableID, scope)
		if err != nil {
			return nil, err
		}
		d, err := table.DifferenceFrom(have)
		if err != nil {
			return nil, err
		}
		differences = append(differences, d)
	}
	return differences, nil
}

func (c *Conn) deletions(ctx context.Context, prefix string, want []Table) (differences []Difference, err error) {
	if prefix == "" {
		return nil, nil
	}
	present, err := c.Tables(ctx, prefix)
	for _, id := range present {
		if indexOf(want, id) < 0 {
			differences = append(differences, Deletion(id))
		}
	}
	return differences, err
}

// DifferenceFrom is Compare for a table that has been read. It leaves alone whatever is in
// order, so that counters keep their values.
func (t Table) DifferenceFrom(have KernelTable) (Difference, error) {
	layout, err := t.Design.Build()
	if err != nil {
		return Difference{}, err
	}
	if layout.AsFound {
		t.Elements = slices.DeleteFunc(slices.Clone(t.Elements), func(e Element) bool { return !have.HasSet(e.Set) })
		return elementDifference(t, have.Elements), nil
	}

	// The kernel cannot change the type of a set or the hook of a chain, so the table is replaced.
	misshapen := slices.ContainsFunc(layout.Sets, have.misshapenSet) || slices.ContainsFunc(layout.Chains, have.Misplaces)
	usable := have
	if misshapen {
		usable = KernelTable{}
	}
	sets := setsByName(layout)
	atWork := usable.atWork()
	isIgnored := func(e Element) bool {
		set := sets[e.Set]
		latched := set != nil && set.Latch && atWork && !slices.Contains(t.Elements, e)
		return set == nil || latched
	}

	d := elementDifference(t, usable.Elements)
	d.Stale = slices.DeleteFunc(d.Stale, isIgnored)
	d.Have = have.Elements
	d.replace = misshapen
	d.create = !usable.Exists
	d.activate = usable.Dormant
	d.Rebuilt = d.create || d.activate
	d.compareSets(layout, sets, usable)
	d.Timed = timedForNewSets(t.Timed, usable)
	if err := d.compareChains(layout, sets, usable); err != nil {
		return Difference{}, fmt.Errorf("nftables table %s: %w", t.Name, err)
	}
	return d, nil
}

func setsByName(layout Layout) map[string]*Set {
	sets := make(map[string]*Set, len(layout.Sets))
	for _, set := range layout.Sets {
		sets[set.Name] = set
	}
	return sets
}

func (d *Difference) compareSets(layout Layout, wanted map[string]*Set, have KernelTable) {
	for _, set := range layout.Sets {
		if !have.HasSet(set.Name) {
			d.Incomplete = true
			d.addSets = append(d.addSets, set)
		}
	}
	for name := range have.sets {
		if wanted[name] == nil {
			d.deleteSets = append(d.deleteSets, name)
		}
	}
}

func (d *Difference) compareChains(layout Layout, sets map[string]*Set, have KernelTable) error {
	wanted := map[string]bool{}
	first, others := splitChains(layout)
	youngest := have.youngestOf(first)
	for _, chain := range slices.Concat(first, others) {
		wanted[chain.Name] = true
		found := have.chains[chain.Name]
		tooOld := found != nil && chain.Hook != nil && !chain.StopsFirst && handleOf(found) < youngest
		if tooOld {
			d.renew(chain)
			continue
		}
		switch {
		case found == nil:
			d.Incomplete = true
			d.addChains = append(d.addChains, chain)
			// Rules that were to be kept go with a table that is replaced.
			chain.Rules = slices.DeleteFunc(slices.Clone(chain.Rules), Rule.kept)
		case chain.Hook != nil && !acceptsByDefault(found):
			d.Rebuilt = true
			d.addChains = append(d.addChains, chain) // Adding a chain again sets its default verdict.
		}
		present := have.Rules[chain.Name]
		same, err := sameRules(d.Family, sets, chain.Rules, present)
		if err != nil {
			return fmt.Errorf("chain %s: %w", chain.Name, err)
		}
		if !same {
			d.Chains = append(d.Chains, ChainDifference{chain, notKept(present, chain.Rules)})
		}
	}
	for name := range have.chains {
		if !wanted[name] {
			d.deleteChains = append(d.deleteChains, name)
		}
	}
	return nil
}

// splitChains returns the chains that stop first, and the others.
func splitChains(layout Layout) (first, others []Chain) {
	for _, chain := range layout.Chains {
		if chain.StopsFirst {
			first = append(first, chain)
		} else {
			others = append(others, chain)
		}
	}
	return first, others
}

// youngestOf returns the greatest handle among these chains. One that is yet to be added is younger than any.
func (k KernelTable) youngestOf(chains []Chain) (handle uint64) {
	for _, chain := range chains {
		found := k.chains[chain.Name]
		if found == nil {
			return math.MaxUint64
		}
		handle = max(handle, handleOf(found))
	}
	return handle
}

// handleOf returns a chain's handle. Those of a table grow with each thing that is added to it.
func handleOf(chain Attrs) uint64 { return chain.Get(unix.NFTA_CHAIN_HANDLE).Number() }

func sameRules(family nftables.TableFamily, sets map[string]*Set, want []Rule, have []KernelRule) (bool, error) {
	if len(want) != len(have) {
		return false, nil
	}
	for i, rule := range want {
		same, err := sameRule(family, sets, rule, have[i])
		if !same {
			return false, err
		}
	}
	return true, nil
}

func sameRule(family nftables.TableFamily, sets map[string]*Set, want Rule, have KernelRule) (bool, error) {
	if want.kept() {
		return want.Handle == have.Handle, nil
	}
	if want.Comment != "" && want.Comment != have.Comment {
		return false, nil
	}
	wanted, err := meaningOfExprs(family, sets, want.Exprs)
	if err != nil {
		return false, err
	}
	return slices.Equal(wanted, meaningOfKernelRule(sets, have)), nil
}

// notKept returns the handles of the present rules that want does not keep.
func notKept(present []KernelRule, want []Rule) (handles []uint64) {
	kept := map[uint64]bool{}
	for _, rule := range want {
		kept[rule.Handle] = true
	}
	for _, rule := range present {
		if !kept[rule.Handle] {
			handles = append(handles, rule.Handle)
		}
	}
	return handles
}

func (k KernelTable) misshapenSet(want *Set) bool {
	have := k.sets[want.Name]
	if have == nil {
		return false
	}
	sameKey := have.Get(unix.NFTA_SET_KEY_LEN).Number() == uint64(want.Key.Bytes)
	sameValue := have.Get(unix.NFTA_SET_DATA_LEN).Number() == uint64(want.Value.Bytes)
	if want.holdsVerdicts() { // The kernel gives those a length of its own.
		sameValue = have.Get(unix.NFTA_SET_DATA_TYPE).Number() == unix.NFT_DATA_VERDICT
	}
	plain := have.Get(unix.NFTA_SET_FLAGS).Number()&(unix.NFT_SET_INTERVAL|unix.NFT_SET_CONSTANT) == 0
	return !sameKey || !sameValue || !plain
}

// Misplaces reports whether the table has the chain, with another hook than it should.
func (k KernelTable) Misplaces(want Chain) bool {
	have := k.chains[want.Name]
	if have == nil {
		return false
	}
	hook := have.Get(unix.NFTA_CHAIN_HOOK)
	if want.Hook == nil {
		return hook != nil
	}
	return *want.Hook != Hook{
		Type:     nftables.ChainType(have.Get(unix.NFTA_CHAIN_TYPE).Text()),
		At:       nftables.ChainHook(hook.Get(unix.NFTA_HOOK_HOOKNUM).Number()),
		Priority: nftables.ChainPriority(hook.Get(unix.NFTA_HOOK_PRIORITY).Number()),
	}
}

func acceptsByDefault(chain Attrs) bool {
	return chain.Get(unix.NFTA_CHAIN_POLICY).Number() == uint64(nftables.ChainPolicyAccept)
}
