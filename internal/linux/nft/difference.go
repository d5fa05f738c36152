package nft

import (
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Difference is what it takes to make a table what it should be. That may be nothing.
type Difference struct {
	TableID
	// Have and Want are all the elements that the table has, and should have.
	Have, Want []Element
	// Stale are the elements to delete, and Missing those to add. An element whose value or
	// owner changes is in both. Those of a set or table that goes as a whole are not listed.
	Stale, Missing []Element
	// Timed are written whether or not the table has them.
	Timed []Timed
	// Rebuilt means that the table as a whole has not been at work. It is missing or dormant,
	// or a set or chain has another type, hook or default verdict than it should.
	Rebuilt bool
	// Incomplete means that the table lacks a set or a chain.
	Incomplete bool
	// Deleted means that the table goes.
	Deleted bool
	// Chains are those whose rules are written anew.
	Chains []ChainDifference

	// replace deletes the table before create adds it. activate ends its dormancy.
	replace, create, activate bool
	addSets                   []*Set
	addChains                 []Chain
	deleteSets, deleteChains  []string
	// renewed are the chains that are deleted before they are added.
	renewed []string
	// deleteRules holds handles, by the name of their chain.
	deleteRules map[string][]uint64
}

// ChainDifference is a chain whose rules are not as they should be.
type ChainDifference struct {
	Chain
	// Replaced are the handles of the rules that go.
	Replaced []uint64
}

// Rewritten reports whether more than elements differ.
func (d Difference) Rewritten() bool {
	changes := len(d.Chains) + len(d.deleteSets) + len(d.deleteChains) + len(d.deleteRules)
	return d.Rebuilt || d.Incomplete || d.Deleted || changes > 0
}

// Empty reports whether nothing differs.
func (d Difference) Empty() bool {
	return !d.Rewritten() && len(d.Stale)+len(d.Missing)+len(d.Timed) == 0
}

// Deletion removes a table.
func Deletion(t TableID) Difference { return Difference{TableID: t, Deleted: true} }

// RuleDeletion removes one rule, from a table that may be another program's.
func RuleDeletion(t TableID, chain string, handle uint64) Difference {
	return Difference{TableID: t, deleteRules: map[string][]uint64{chain: {handle}}}
}

// Renewal deletes a base chain and adds it again. It then runs before the others of its priority.
func Renewal(t TableID, chain Chain) Difference {
	d := Difference{TableID: t}
	d.renew(chain)
	return d
}

func (d *Difference) renew(chain Chain) {
	d.renewed = append(d.renewed, chain.Name)
	d.addChains = append(d.addChains, chain)
	d.Chains = append(d.Chains, ChainDifference{Chain: chain})
}

// Between returns a Difference for each table of after, without reading the kernel or building
// a design. If the lists differ in their tables or in a design, it returns only false.
func Between(before, after []Table) (differences []Difference, onlyElements bool) {
	if len(before) != len(after) {
		return nil, false
	}
	for _, table := range after {
		at := indexOf(before, table.TableID)
		if at < 0 || !reflect.DeepEqual(before[at].Design, table.Design) {
			return nil, false
		}
		differences = append(differences, elementDifference(table, distinct(before[at].Elements)))
	}
	return differences, true
}

func indexOf(tables []Table, id TableID) int {
	return slices.IndexFunc(tables, func(t Table) bool { return t.TableID == id })
}

// Describe words the gravest part of each difference.
func Describe(differences []Difference) (drift []model.Drift) {
	for _, d := range differences {
		note := func(kind model.DriftKind, what string) {
			drift = append(drift, model.Drift{Kind: kind, What: what + d.Name})
		}
		switch {
		case d.Deleted:
			note(model.Stale, "nftables table ")
		case d.Rebuilt:
			note(model.Missing, "nftables table ")
		case d.Rewritten():
			note(model.Stale, "nftables rules in ")
		case len(d.Stale) > 0:
			note(model.Stale, "elements in nftables table ")
		case len(d.Missing) > 0:
			note(model.Missing, "elements in nftables table ")
		}
	}
	return drift
}
