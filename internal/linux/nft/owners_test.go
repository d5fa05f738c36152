package nft

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

// randomOwner returns an owner's elements in each of two tables. Keys are few, so owners share some.
func randomOwner(dice *rand.Rand, name string) (elements [2][]Element) {
	for range dice.IntN(5) {
		e := Element{Set: strconv.Itoa(dice.IntN(2)), Key: strconv.Itoa(dice.IntN(8)), Value: strconv.Itoa(dice.IntN(2))}
		if dice.IntN(3) > 0 {
			e.Owner = name
		}
		table := dice.IntN(2)
		elements[table] = append(elements[table], e)
	}
	return elements
}

func tablesOf(owners [][2][]Element) []Table {
	tables := []Table{{TableID: Inet("t"), Design: unbuildable{}}, {TableID: Bridge("t"), Design: unbuildable{}}}
	for _, owner := range owners {
		for i := range tables {
			tables[i].Elements = append(tables[i].Elements, owner[i]...)
		}
	}
	return tables
}

// changesBetween words what would be written, in an order that does not depend on the owners'.
func changesBetween(before, after []Table) (changes []string) {
	differences, _ := Between(before, after)
	for _, d := range differences {
		for _, e := range d.Stale {
			changes = append(changes, fmt.Sprint("delete", d.TableID, e))
		}
		for _, e := range d.Missing {
			changes = append(changes, fmt.Sprint("add", d.TableID, e))
		}
	}
	slices.Sort(changes)
	return changes
}

func TestSampleAgreesWithTheWholeTables(t *testing.T) {
	const seeds = 5000
	var agreed, wrongButRefused int
	for seed := range uint64(seeds) {
		dice := rand.New(rand.NewPCG(seed, 0))
		var before, after, sampleBefore, sampleAfter [][2][]Element
		count := 1 + dice.IntN(6)
		subject := dice.IntN(count)
		for i := range count {
			old := randomOwner(dice, strconv.Itoa(i))
			now := old
			if i == subject { // It comes, goes or changes, since either side may be empty.
				now = randomOwner(dice, strconv.Itoa(i))
			}
			before = append(before, old)
			after = append(after, now)
			if i == subject || dice.IntN(3) == 0 {
				sampleBefore = append(sampleBefore, old)
				sampleAfter = append(sampleAfter, now)
			}
		}
		stored := CountOwners(tablesOf(before))
		owners, ok := stored.Replace(tablesOf(sampleBefore), tablesOf(sampleAfter))
		fast := changesBetween(tablesOf(sampleBefore), tablesOf(sampleAfter))
		full := changesBetween(tablesOf(before), tablesOf(after))
		switch {
		case !bytes.Equal(stored, CountOwners(tablesOf(before))):
			t.Fatalf("seed %d: Replace has altered its receiver", seed)
		case !ok && len(sampleBefore) == count:
			t.Fatalf("seed %d: refused although the sample has every owner", seed)
		case !ok && !slices.Equal(fast, full):
			wrongButRefused++
		case !ok:
		case !slices.Equal(fast, full):
			t.Fatalf("seed %d: the sample gives %v, and the whole tables %v", seed, fast, full)
		case !bytes.Equal(owners, CountOwners(tablesOf(after))):
			t.Fatalf("seed %d: the counts differ from those of the whole tables", seed)
		default:
			agreed++
		}
	}
	if agreed < seeds/4 || wrongButRefused < seeds/10 {
		t.Errorf("too few cases of a kind: %d agreed, and %d were rightly refused", agreed, wrongButRefused)
	}
}

func TestCollisionOnlyRefuses(t *testing.T) {
	var present, colliding Element
	byHash := map[uint32]Element{}
	for i := 0; present.Key == ""; i++ { // 32 bits collide after some 80,000 keys.
		colliding = Element{Set: "s", Key: strconv.Itoa(i)}
		hash := hashOf(Inet("t"), colliding.place())
		present = byHash[hash]
		byHash[hash] = colliding
	}
	none := []Table{tableWith("t")}
	if _, ok := CountOwners([]Table{tableWith("t", present)}).Replace(none, []Table{tableWith("t", colliding)}); ok {
		t.Error("an element was added whose hash has an owner")
	}
	both := []Table{tableWith("t", present, colliding)}
	if owners, ok := Owners(nil).Replace(none, both); !ok || !bytes.Equal(owners, CountOwners(both)) {
		t.Errorf("adding both gives %x, %t", owners, ok)
	}
}

func TestOwnersThatDoNotFitAreRefused(t *testing.T) {
	one := []Table{tableWith("t", Element{Set: "s", Key: "1"})}
	none := []Table{tableWith("t")}
	if _, ok := Owners(nil).Replace(one, none); ok {
		t.Error("an element was deleted that has never been counted")
	}
	if _, ok := (Owners{1, 2, 3}).Replace(none, one); ok {
		t.Error("a list that was cut short is used")
	}
}

func BenchmarkReplace(b *testing.B) {
	all := make([]Element, 100_000)
	for i := range all {
		all[i] = Element{Set: "s", Key: strconv.Itoa(i)}
	}
	owners := CountOwners([]Table{tableWith("t", all...)})
	before := []Table{tableWith("t", all[:30]...)}
	after := []Table{tableWith("t")}
	for b.Loop() {
		if _, ok := owners.Replace(before, after); !ok {
			b.Fatal("refused")
		}
	}
}
