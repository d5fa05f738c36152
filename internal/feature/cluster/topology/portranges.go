package topology

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// PortRange is the ports from First to Last, both included.
type PortRange struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last"`
}

// PortRanges are sorted, and neither overlap nor touch.
type PortRanges []PortRange

// MostPortRanges bounds those of one node. Every peer has a routing rule for each.
const MostPortRanges = 64

// Contains reports whether a port is in one of the ranges.
func (ranges PortRanges) Contains(port uint16) bool {
	return slices.ContainsFunc(ranges, func(r PortRange) bool { return r.First <= port && port <= r.Last })
}

// Grown returns the ranges with those that are needed now. The earlier ones stay for as long as there is
// room, since a job that has stopped is likely to come back with the same port.
func (ranges PortRanges) Grown(needed ...PortRange) PortRanges {
	if all := joinPorts(slices.Concat(ranges, needed)); len(all) <= MostPortRanges {
		return all
	}
	all := joinPorts(slices.Clone(needed))
	for len(all) > MostPortRanges {
		all = all.withoutNarrowestGap()
	}
	return all
}

// joinPorts overwrites its argument.
func joinPorts(ranges []PortRange) (joined PortRanges) {
	slices.SortFunc(ranges, func(a, b PortRange) int { return cmp.Compare(a.First, b.First) })
	for _, r := range ranges {
		last := len(joined) - 1
		if last >= 0 && int(r.First) <= int(joined[last].Last)+1 {
			joined[last].Last = max(joined[last].Last, r.Last)
		} else {
			joined = append(joined, r)
		}
	}
	return joined
}

func (ranges PortRanges) withoutNarrowestGap() PortRanges {
	gapBefore := func(i int) uint16 { return ranges[i].First - ranges[i-1].Last }
	narrowest := 1
	for i := 2; i < len(ranges); i++ {
		if gapBefore(i) < gapBefore(narrowest) {
			narrowest = i
		}
	}
	ranges[narrowest-1].Last = ranges[narrowest].Last
	return slices.Delete(ranges, narrowest, narrowest+1)
}

func (ranges PortRanges) check() error {
	if len(ranges) > MostPortRanges {
		return fmt.Errorf("it lists over %d ranges of ports", MostPortRanges)
	}
	var previous uint16
	for _, r := range ranges {
		if r.First <= previous || r.Last < r.First {
			return errors.New("its ranges of ports do not ascend from 1")
		}
		previous = r.Last
	}
	return nil
}
