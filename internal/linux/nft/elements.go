package nft

import "slices"

// A table may hold hundreds of thousands of elements. They are compared one set at a time and by their
// positions, which needs few copies and only small maps.

// positionsBySet returns where in the list the elements of each set are.
func positionsBySet(elements []Element) map[string][]int32 {
	positions := map[string][]int32{}
	for i := range elements {
		set := elements[i].Set
		positions[set] = append(positions[set], int32(i))
	}
	return positions
}

// firstByKey returns the first of the positions that has each key.
func firstByKey(elements []Element, positions []int32) map[string]int32 {
	first := make(map[string]int32, len(positions))
	for _, at := range slices.Backward(positions) {
		first[elements[at].Key] = at
	}
	return first
}

// distinct returns the first element of each place. That is the list itself if no place repeats.
func distinct(elements []Element) []Element {
	repeats := make([]bool, len(elements))
	for _, positions := range positionsBySet(elements) {
		if len(positions) == 1 {
			continue
		}
		first := firstByKey(elements, positions)
		if len(first) == len(positions) {
			continue
		}
		for _, at := range positions {
			repeats[at] = first[elements[at].Key] != at
		}
	}
	if !slices.Contains(repeats, true) {
		return elements
	}
	return unmarked(elements, repeats)
}

// elementDifference compares a table's elements with some among which no place repeats.
func elementDifference(want Table, have []Element) Difference {
	d := Difference{TableID: want.TableID, Have: have, Want: distinct(want.Elements)}
	if slices.Equal(d.Have, d.Want) {
		return d
	}
	isWanted := make([]bool, len(d.Have))
	isPresent := make([]bool, len(d.Want))
	wantedBySet := positionsBySet(d.Want)
	for set, positions := range positionsBySet(d.Have) {
		wanted := firstByKey(d.Want, wantedBySet[set])
		for _, at := range positions {
			match, found := wanted[d.Have[at].Key]
			if found && d.Want[match] == d.Have[at] {
				isWanted[at] = true
				isPresent[match] = true
			}
		}
	}
	d.Stale = unmarked(d.Have, isWanted)
	d.Missing = unmarked(d.Want, isPresent)
	return d
}

// unmarked returns the elements whose marks are false, or nil.
func unmarked(elements []Element, marks []bool) []Element {
	count := 0
	for _, marked := range marks {
		if !marked {
			count++
		}
	}
	rest := slices.Grow([]Element(nil), count)
	for i, marked := range marks {
		if !marked {
			rest = append(rest, elements[i])
		}
	}
	return rest
}
