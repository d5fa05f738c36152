package lookups

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/ledger"
)

const (
	// A container's latest maxRefusals are remembered for refusalMemory.
	maxRefusals   = 64
	refusalMemory = time.Hour
	// A refusal is neither renewed nor replaced for refusalPause, so a flood of queries writes little.
	refusalPause = 10 * time.Second
)

// Refuse notes that the policy forbids the container to look up a name.
func (l *Log) Refuse(name string) {
	var none netip.Addr
	e := entry{name: name, ends: ledger.Now() + refusalMemory}
	replaced := l.find(name, none)
	if list := l.byAddr[none]; replaced == nil && len(list) >= maxRefusals {
		oldest := slices.MinFunc(list, func(a, b entry) int { return cmp.Compare(a.ends, b.ends) })
		replaced = l.find(oldest.name, none)
	}
	switch {
	case replaced == nil:
		l.put(e)
		l.store([]entry{e}, false)
	case e.ends-replaced.ends >= refusalPause:
		other := replaced.name != name
		*replaced = e
		l.store([]entry{e}, other)
	}
}

// Refusals returns those that are still remembered, in no order.
func (l *Log) Refusals() (refusals []spec.Refusal) {
	now := ledger.Now()
	for _, e := range l.byAddr[netip.Addr{}] {
		if e.ends > now {
			refusals = append(refusals, spec.Refusal{Name: e.name, Age: refusalMemory - (e.ends - now)})
		}
	}
	return refusals
}
