package nft

import (
	"cmp"
	"encoding/binary"
	"slices"
	"sort"
)

// Owners says how many owners each element of some tables has. It is a sorted list of short
// hashes of table, set and key, with one entry for each owner. It may be stored as it is.
type Owners []byte

const hashLen = 4

// CountOwners counts the owners in whole tables.
func CountOwners(tables []Table) Owners {
	var hashes []uint32
	for _, table := range tables {
		for _, e := range table.Elements {
			if table.counts(e) {
				hashes = append(hashes, hashOf(table.TableID, e.place()))
			}
		}
	}
	slices.Sort(hashes)
	owners := make(Owners, 0, hashLen*len(hashes))
	for _, hash := range hashes {
		owners = binary.BigEndian.AppendUint32(owners, hash)
	}
	return owners
}

// hashOf is FNV-1a, folded to 32 bits. hash/fnv would allocate for each string.
func hashOf(table TableID, p place) uint32 {
	const offsetBasis, prime = 14695981039346656037, 1099511628211
	hash := (offsetBasis ^ uint64(table.Family)) * prime
	for _, part := range [...]string{table.Name, p.set, p.key} {
		for i := range len(part) {
			hash = (hash ^ uint64(part[i])) * prime
		}
		hash = (hash ^ uint64(len(part))) * prime
	}
	return uint32(hash ^ hash>>32)
}

// Replace returns the counts after a change that is known only from a sample: before and after
// hold the elements of some owners, among them all that change. It does not alter o.
//
// It returns false if an element that is to be added, deleted or changed has an owner outside
// the sample, because Between would then be wrong about it. Two elements with one hash look
// like one with more owners, so a collision can only make it return false.
func (o Owners) Replace(before, after []Table) (Owners, bool) {
	if len(o)%hashLen != 0 {
		return nil, false
	}
	var changes []countChange
	for at, s := range sharesOf(before, after) {
		rewritten := s.before.first != s.after.first
		if !rewritten && s.before.owners == s.after.owners {
			continue
		}
		hash := hashOf(at.table, at.place)
		start, end := o.find(hash)
		outside := (end-start)/hashLen - s.before.owners
		if outside < 0 || (rewritten && outside > 0) {
			return nil, false
		}
		changes = append(changes, countChange{hash, s.after.owners - s.before.owners})
	}
	return o.with(changes)
}

// tablePlace is the place of an element among all tables.
type tablePlace struct {
	table TableID
	place
}

// share is the part that a sample has in one element.
type share struct {
	// first is the element that would be written, or zero if there are no owners.
	first  Element
	owners int
}

func (s *share) add(e Element) {
	if s.owners == 0 {
		s.first = e
	}
	s.owners++
}

type shareChange struct{ before, after share }

func sharesOf(before, after []Table) map[tablePlace]*shareChange {
	shares := map[tablePlace]*shareChange{}
	at := func(table Table, e Element) *shareChange {
		key := tablePlace{table.TableID, e.place()}
		if shares[key] == nil {
			shares[key] = &shareChange{}
		}
		return shares[key]
	}
	for _, table := range before {
		for _, e := range table.Elements {
			if table.counts(e) {
				at(table, e).before.add(e)
			}
		}
	}
	for _, table := range after {
		for _, e := range table.Elements {
			if table.counts(e) {
				at(table, e).after.add(e)
			}
		}
	}
	return shares
}

// find returns the offsets between which the entries of a hash are, or would be.
func (o Owners) find(hash uint32) (start, end int) {
	entry := func(i int) uint32 { return binary.BigEndian.Uint32(o[i*hashLen:]) }
	first := sort.Search(len(o)/hashLen, func(i int) bool { return entry(i) >= hash })
	next := sort.Search(len(o)/hashLen, func(i int) bool { return entry(i) > hash })
	return first * hashLen, next * hashLen
}

// countChange adds owners to a hash, or takes some away.
type countChange struct {
	hash   uint32
	owners int
}

// with returns a changed copy, or false if a count would fall below zero.
func (o Owners) with(changes []countChange) (Owners, bool) {
	if len(changes) == 0 {
		return o, true
	}
	slices.SortFunc(changes, func(a, b countChange) int { return cmp.Compare(a.hash, b.hash) })
	changed := make(Owners, 0, len(o)+hashLen*len(changes))
	rest := o
	for len(changes) > 0 {
		hash := changes[0].hash
		start, end := rest.find(hash)
		owners := (end - start) / hashLen
		for len(changes) > 0 && changes[0].hash == hash {
			owners += changes[0].owners
			changes = changes[1:]
		}
		if owners < 0 {
			return nil, false
		}
		changed = append(changed, rest[:start]...)
		for range owners {
			changed = binary.BigEndian.AppendUint32(changed, hash)
		}
		rest = rest[end:]
	}
	return append(changed, rest...), true
}
