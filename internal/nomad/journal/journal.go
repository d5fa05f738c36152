package journal

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/nomad"
)

const (
	// room bounds the journal's changes, in bytes. Every agent reads all of it each time.
	room = 24 << 10
	// largestChange bounds the JSON of one change, so that the journal always has room for several.
	largestChange = 4 << 10
)

// Stamp is what every change has, beside what it says of its record.
type Stamp struct {
	// Tag is random. By it a reader finds its place in the journal.
	Tag uint64 `json:"tag"`
	// Index is that of the record's variable after the write.
	Index uint64 `json:"index"`
}

func (s Stamp) stamp() Stamp { return s } //nolint:unused // It is called through Change, by types of other packages.

// Change is the journal's item for one write of a record. It is a struct C that embeds a Stamp, and is stored as JSON.
type Change[C any] interface {
	stamp() Stamp
	// Key returns that of the record. For a damaged change it is zero.
	Key() Key
	// WithTag returns the change with another tag.
	WithTag(tag uint64) C
}

// Fits reports whether a change is small enough for the journal. One that is not must leave out what
// it says of the record, which the readers then read.
func Fits[C Change[C]](c C) bool { return sizeOf(c) <= largestChange }

func sizeOf[C Change[C]](c C) int {
	text, _ := json.Marshal(c) // Writing the journal reports a change that cannot be encoded.
	return len(text)
}

// Journal is one version of the variable that has the latest changes.
type Journal[C Change[C]] struct {
	// Dropped is the tag of the last change for which there is no room any more, or 0.
	Dropped uint64 `json:"dropped,omitempty"`
	// Changes are in the order in which they were announced.
	Changes []C `json:"changes"`

	// index is the variable's, or 0 if there is none.
	index uint64
}

// JournalPath returns the journal's variable.
func (c Channel) JournalPath() string { return c.Dir + "journal" }

// Await returns once the journal may have changed since an earlier call, which returned the
// index after. For 0 it does not wait. Any server answers it, and it may run beside any other call.
func Await[C Change[C]](ctx context.Context, c Channel, after uint64) (Journal[C], uint64, error) {
	v, index, err := c.Nearest().AwaitVariable(ctx, c.JournalPath(), after)
	return decode[C](c, v), index, err
}

// read asks the leader.
func read[C Change[C]](ctx context.Context, c Channel) (Journal[C], error) {
	v, err := c.Store.Read(ctx, c.JournalPath())
	return decode[C](c, v), err
}

// decode takes a damaged variable for an empty journal in which no reader finds its place. The next
// writer replaces it.
func decode[C Change[C]](c Channel, v nomad.Variable) Journal[C] {
	j, err := nomad.Decode[Journal[C]](c.JournalPath(), v)
	namesNoRecord := func(change C) bool { return change.Key() == Key{} }
	if err != nil || slices.ContainsFunc(j.Changes, namesNoRecord) {
		j = Journal[C]{Dropped: v.Index}
	}
	j.index = v.Index
	return j
}

// sameAs reports whether both are the same version.
func (j Journal[C]) sameAs(other Journal[C]) bool {
	return j.index == other.index && j.end() == other.end()
}

// end returns the tag of the last change.
func (j Journal[C]) end() uint64 {
	if len(j.Changes) == 0 {
		return j.Dropped
	}
	return j.Changes[len(j.Changes)-1].stamp().Tag
}

// after returns the changes that follow the one with a tag. found is false if the journal cannot tell.
func (j Journal[C]) after(tag uint64) (changes []C, found bool) {
	if tag == j.Dropped {
		return j.Changes, true
	}
	at := slices.IndexFunc(j.Changes, func(c C) bool { return c.stamp().Tag == tag })
	return j.Changes[at+1:], at >= 0
}

// with returns the journal with more changes, less the oldest for which there is no room.
func (j Journal[C]) with(changes []C) Journal[C] {
	j.Changes = slices.Concat(j.Changes, changes)
	size := 0
	for i, c := range slices.Backward(j.Changes) {
		size += sizeOf(c)
		if size > room {
			j.Dropped = c.stamp().Tag
			j.Changes = j.Changes[i+1:]
			break
		}
	}
	return j
}

// appendTo makes one attempt, and reports whether it has won the check-and-set.
func appendTo[C Change[C]](ctx context.Context, c Channel, changes []C) (appended bool, err error) {
	j, err := read[C](ctx, c)
	if err != nil {
		return false, err
	}
	// A lost answer makes a writer append its changes again. Each copy needs a tag of its own.
	for i, change := range changes {
		changes[i] = change.WithTag(1 + c.Rand.Uint64N(1<<48))
	}
	_, err = nomad.Replace(ctx, c.Store, c.JournalPath(), j.with(changes), j.index)
	if errors.Is(err, nomad.ErrConflict) {
		return false, nil
	}
	return err == nil, err
}
