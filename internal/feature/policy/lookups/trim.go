package lookups

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
)

// A container has at most Limit pairs of a name and an address. It then loses all but the Kept that
// are worth most. They go in bulk because finding the open connections is slow.
const (
	Limit = 2000
	Kept  = 1000
)

// Worth tells which of a container's lookups to keep.
type Worth struct {
	// Listed reports whether its rules list a name.
	Listed func(name string) bool
	// Connected returns the addresses with which it has connections.
	Connected func() map[netip.Addr]bool
}

// trim removes all but Kept entries, and returns those that it has removed. It leaves the refusals.
func (l *Log) trim(worth Worth, now time.Duration) (evicted []entry) {
	type ranked struct {
		entry
		rank int
	}
	connected := worth.Connected()
	var all []ranked
	for addr, list := range l.byAddr {
		if !addr.IsValid() {
			continue
		}
		for _, e := range list {
			all = append(all, ranked{e, rankOf(worth.Listed(e.name), connected[addr], e.ends > now)})
		}
		l.entries -= len(list)
		delete(l.byAddr, addr)
	}
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(b.ends, a.ends)) })
	for i, e := range all {
		if i < Kept {
			l.put(e.entry)
		} else {
			evicted = append(evicted, e.entry)
		}
	}
	return evicted
}

// rankOf is lowest for what is worth most. A name that is not listed matters only to a later policy.
func rankOf(listed, connected, inForce bool) int {
	switch {
	case listed && connected:
		return 0
	case listed && inForce:
		return 1
	case connected:
		return 2
	}
	return 3
}
