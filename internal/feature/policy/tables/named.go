package tables

import (
	"context"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Named is the elements that egress by name asks of a realm's inet table. domains.go says what they mean.
type Named struct {
	Table  nft.TableID
	layout *layout
}

// NamedIn returns them for a realm's policy.
func NamedIn(file, text string) (Named, error) {
	l, err := layoutOf(file, text)
	return Named{nft.Inet(TableName(file)), l}, err
}

// Policy returns the policy, which the caller must not change.
func (n Named) Policy() *spec.Policy { return n.layout.Policy }

// Concerns reports whether the policy lists a domain for a job.
func (n Named) Concerns(job model.Job) bool {
	return slices.ContainsFunc(n.layout.domainGrants, func(g grant) bool { return g.subject.selectors[0].Matches(job) })
}

// Elements returns those for a member's Lookups, each once, with the most time that any gives it.
// The elements of expired ones have none.
func (n Named) Elements(m spec.Member) (elements []nft.Timed) {
	if len(m.Lookups) == 0 {
		return nil
	}
	asker, _ := AskerOf(m) // Without a veth it has no lookups.
	places := map[nft.Timed]int{}
	for _, g := range n.layout.domainGrants {
		if !g.subject.selectors[0].Matches(m.Job) {
			continue
		}
		for _, l := range m.Lookups {
			if !g.domains.has(l.Name) {
				continue
			}
			place := nft.Timed{Set: nft.FamilyOf(l.Addr).Set(g.domains.set), Key: nft.Key(asker.number(), l.Addr.AsSlice())}
			at, known := places[place]
			if !known {
				at = len(elements)
				places[place] = at
				elements = append(elements, place)
			}
			elements[at].Left = max(elements[at].Left, l.Left)
		}
	}
	return elements
}

// Changes reads the kernel. It returns the elements that the members' Lookups call for and that are missing or end
// too early, and deletions of those that are no member's.
func (n Named) Changes(ctx context.Context, conn *nft.Conn, members []spec.Member) (changes []nft.Timed, err error) {
	present, err := n.read(ctx, conn)
	if err != nil {
		return nil, err
	}
	numbers := map[string]bool{}
	for _, m := range members {
		asker, _ := AskerOf(m)
		numbers[string(asker.number())] = true
		for _, e := range n.Elements(m) {
			left, exists := present[nft.Timed{Set: e.Set, Key: e.Key}]
			endsEarly := e.Left > left+time.Minute // The two times were read at different moments.
			if endsEarly || (!exists && e.Left > 0) {
				changes = append(changes, e)
			}
		}
	}
	for e := range present {
		if !numbers[e.Key[:len(Asker{}.number())]] {
			changes = append(changes, e)
		}
	}
	return changes, nil
}

// read returns the time that each of the kernel's elements has left.
func (n Named) read(ctx context.Context, conn *nft.Conn) (map[nft.Timed]time.Duration, error) {
	present := map[nft.Timed]time.Duration{}
	for _, name := range n.layout.domainSetNames() {
		for _, f := range nft.Families() {
			elements, err := conn.ReadSet(ctx, n.Table, f.Set(name))
			if err != nil {
				return nil, err
			}
			for _, e := range elements {
				present[nft.Timed{Set: e.Set, Key: e.Key}] = time.Duration(e.ExpiresMillis) * time.Millisecond
			}
		}
	}
	return present, nil
}
