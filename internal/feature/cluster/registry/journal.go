package registry

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/nomad"
)

// journalRoom bounds the journal's changes, in bytes. Every agent reads all of it each time. It holds
// about 90 starts or stops of containers.
const journalRoom = 24 << 10

// Journal is one version of the variable that has the latest changes.
type Journal struct {
	// Dropped is the tag of the last change for which there is no room any more, or 0.
	Dropped uint64 `json:"dropped,omitempty"`
	// Changes are in the order in which they were announced.
	Changes []change `json:"changes"`

	// index is the variable's, or 0 if there is none.
	index uint64
}

func (r Registry) journalPath() string { return r.dir() + "journal" }

// AwaitJournal returns once the journal may have changed since an earlier call, which returned the
// index after. For 0 it does not wait. Any server answers it, and it may run beside any other call.
func (r Registry) AwaitJournal(ctx context.Context, after uint64) (Journal, uint64, error) {
	v, index, err := r.anyServer().AwaitVariable(ctx, r.journalPath(), after)
	return r.journalIn(v), index, err
}

// readJournal asks the leader.
func (r Registry) readJournal(ctx context.Context) (Journal, error) {
	v, err := r.Store.Read(ctx, r.journalPath())
	return r.journalIn(v), err
}

// journalIn takes a damaged variable for an empty journal in which no reader finds its place. The next
// writer replaces it.
func (r Registry) journalIn(v nomad.Variable) Journal {
	j, err := nomad.Decode[Journal](r.journalPath(), v)
	namesNoNode := func(c change) bool { return !c.Subnet.IsValid() }
	if err != nil || slices.ContainsFunc(j.Changes, namesNoNode) {
		j = Journal{Dropped: v.Index}
	}
	j.index = v.Index
	return j
}

// SameAs reports whether both are the same version.
func (j Journal) SameAs(other Journal) bool { return j.index == other.index && j.end() == other.end() }

// end returns the tag of the last change.
func (j Journal) end() uint64 {
	if len(j.Changes) == 0 {
		return j.Dropped
	}
	return j.Changes[len(j.Changes)-1].Tag
}

// after returns the changes that follow the one with a tag. found is false if the journal cannot tell.
func (j Journal) after(tag uint64) (changes []change, found bool) {
	if tag == j.Dropped {
		return j.Changes, true
	}
	at := slices.IndexFunc(j.Changes, func(c change) bool { return c.Tag == tag })
	return j.Changes[at+1:], at >= 0
}

// with returns the journal with more changes, less the oldest for which there is no room.
func (j Journal) with(changes []change) Journal {
	j.Changes = slices.Concat(j.Changes, changes)
	size := 0
	for i, c := range slices.Backward(j.Changes) {
		size += c.size()
		if size > journalRoom {
			j.Dropped = c.Tag
			j.Changes = j.Changes[i+1:]
			break
		}
	}
	return j
}

// appendToJournal makes one attempt, and reports whether it has won the check-and-set.
func (r Registry) appendToJournal(ctx context.Context, changes []change) (appended bool, err error) {
	j, err := r.readJournal(ctx)
	if err != nil {
		return false, err
	}
	// A lost answer makes a writer append its changes again. Each copy needs a tag of its own.
	for i := range changes {
		changes[i].Tag = 1 + r.Rand.Uint64N(1<<48)
	}
	_, err = nomad.Replace(ctx, r.Store, r.journalPath(), j.with(changes), j.index)
	if errors.Is(err, nomad.ErrConflict) {
		return false, nil
	}
	return err == nil, err
}
