package nft

import (
	"errors"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/model"
)

// unbuildable is a Design that fails whoever builds it.
type unbuildable struct{ Version int }

func (unbuildable) Build() (Layout, error) { return Layout{}, errors.New("the design was built") }

func tableWith(name string, elements ...Element) Table {
	return Table{TableID: Inet(name), Design: unbuildable{}, Elements: elements}
}

func TestBetweenFindsElements(t *testing.T) {
	a := Element{Set: "s", Key: "1", Owner: "a"}
	b := Element{Set: "s", Key: "1", Owner: "b"}
	other := Element{Set: "s", Key: "2", Owner: "a"}
	redirected := Element{Set: "s", Key: "1", Value: "x", Owner: "a"}
	type list = []Element
	for _, c := range []struct {
		name                          string
		before, after, stale, missing list
	}{
		{"nothing changes", list{a, other}, list{other, a}, nil, nil},
		{"one comes and one goes", list{a}, list{other}, list{a}, list{other}},
		{"a value changes", list{a}, list{redirected}, list{a}, list{redirected}},
		{"a second owner comes", list{a}, list{a, b}, nil, nil},
		{"the second owner goes", list{a, b}, list{a}, nil, nil},
		{"the first owner goes", list{a, b}, list{b}, list{a}, list{b}},
	} {
		differences, onlyElements := Between([]Table{tableWith("t", c.before...)}, []Table{tableWith("t", c.after...)})
		if !onlyElements || len(differences) != 1 {
			t.Fatalf("%s: got %v, %t", c.name, differences, onlyElements)
		}
		d := differences[0]
		if !slices.Equal(d.Stale, c.stale) || !slices.Equal(d.Missing, c.missing) || d.Rewritten() {
			t.Errorf("%s: got %+v", c.name, d)
		}
	}
}

func TestBetweenDeclinesAnyOtherChange(t *testing.T) {
	one, two := tableWith("one"), tableWith("two")
	for name, after := range map[string][]Table{
		"a table goes":     {one},
		"a table comes":    {one, two, tableWith("three")},
		"another name":     {one, tableWith("three")},
		"another family":   {one, {TableID: Bridge("two"), Design: two.Design}},
		"a design changes": {one, {TableID: two.TableID, Design: unbuildable{Version: 2}}},
	} {
		if _, onlyElements := Between([]Table{one, two}, after); onlyElements {
			t.Errorf("%s: taken for a change of elements", name)
		}
	}
	if _, onlyElements := Between([]Table{one, two}, []Table{two, one}); !onlyElements {
		t.Error("the order of the tables counts")
	}
}

func TestDifferenceFromNoTable(t *testing.T) {
	elements := []Element{{Set: "s", Key: "1"}}
	layout := Layout{Sets: []*Set{{Name: "s"}}, Chains: []Chain{{Name: "c", Rules: []Rule{{Handle: 7}, {Exprs: Drop()}}}}}
	d, err := Table{TableID: Inet("t"), Design: layout, Elements: elements}.DifferenceFrom(KernelTable{})
	if err != nil || !d.Rebuilt || !slices.Equal(d.Missing, elements) {
		t.Fatalf("got %+v, %v", d, err)
	}
	if rules := d.Chains[0].Rules; len(rules) != 1 || rules[0].kept() {
		t.Errorf("a rule that the kernel lacks is to be kept: %+v", rules)
	}

	d, err = Table{TableID: Inet("t"), Design: Layout{AsFound: true}, Elements: elements}.DifferenceFrom(KernelTable{})
	if err != nil || !d.Empty() {
		t.Errorf("a table that is to stay as found is created: %+v, %v", d, err)
	}
}

func TestDescribe(t *testing.T) {
	some := []Element{{Set: "s", Key: "1"}}
	got := Describe([]Difference{
		{TableID: Inet("in_order")},
		Deletion(Inet("a")),
		{TableID: Inet("b"), Rebuilt: true, Missing: some},
		{TableID: Inet("c"), Chains: []ChainDifference{{}}, Stale: some},
		{TableID: Inet("d"), Stale: some, Missing: some},
		{TableID: Inet("e"), Missing: some},
	})
	want := []model.Drift{
		{Kind: model.Stale, What: "nftables table a"},
		{Kind: model.Missing, What: "nftables table b"},
		{Kind: model.Stale, What: "nftables rules in c"},
		{Kind: model.Stale, What: "elements in nftables table d"},
		{Kind: model.Missing, What: "elements in nftables table e"},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
