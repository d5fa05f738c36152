package journal

import (
	"context"
	"iter"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/nomad"
)

// Replica is what one process keeps of a channel's records, by the paths of their variables.
type Replica[C any] interface {
	// Channel returns the way to the variables, which may have another connection each time.
	Channel() Channel
	// Paths yields those of all records that it knows. Take may be called meanwhile.
	Paths() iter.Seq[string]
	// IndexAt returns the index that a variable had when it was last taken in, or 0.
	IndexAt(path string) uint64
	// Take takes in a variable that has been read. Its index is 0 if it does not exist. After a restore
	// it may be older than what the replica has.
	Take(path string, v nomad.Variable)
	// Apply takes in a change, unless that says too little. The variable is then read.
	Apply(path string, c C) (applied bool)
}

// Follower keeps a replica up to date. It is not safe for concurrent use.
type Follower[C Change[C]] struct {
	replica Replica[C]
	// journal and markers are the latest that have been heard of.
	journal Journal[C]
	markers Markers

	// place is the journal whose changes have all been taken in, without those changes.
	place Journal[C]
	// followed has the index that each marker had before its shard was last listed.
	followed Markers
	// reached is the highest index that the servers are known to have. An answer that is older is not used.
	reached uint64
	// rewound means that the servers have gone back in time, and that Rewound has yet to say so.
	rewound bool
	// unannounced has the writes of this process that the other nodes have yet to be told of.
	unannounced map[Key]C
}

// NewFollower returns one that has heard nothing yet. Refresh is its first step.
func NewFollower[C Change[C]](replica Replica[C]) *Follower[C] {
	return &Follower[C]{replica: replica, followed: Markers{}, unannounced: map[Key]C{}}
}

// HearJournal takes what Await has returned, and reports whether Follow has anything to do.
func (f *Follower[C]) HearJournal(j Journal[C]) (news bool) {
	f.journal = j
	return !j.sameAs(f.place)
}

// HearMarkers takes what AwaitMarkers has returned.
func (f *Follower[C]) HearMarkers(markers Markers) { f.markers = markers }

// Marker returns the latest index of a marker that has been heard of, or 0.
func (f *Follower[C]) Marker(name string) uint64 { return f.markers[name] }

// Rewound reports, once, that the servers have been found to have lost some of what they had.
func (f *Follower[C]) Rewound() bool {
	rewound := f.rewound
	f.rewound = false
	return rewound
}

// hearLeader gets the journal and the markers as they are now.
func (f *Follower[C]) hearLeader(ctx context.Context) error {
	channel := f.replica.Channel()
	j, err := read[C](ctx, channel)
	if err != nil {
		return err
	}
	markers, index, err := channel.markersAt(ctx, channel.Store, 0)
	if err != nil {
		return err
	}
	f.journal = j
	f.markers = markers
	f.reached = max(f.reached, index)
	return nil
}

// Refresh reads every record as it is now. What it has read stays known after an error.
func (f *Follower[C]) Refresh(ctx context.Context) error {
	if err := f.hearLeader(ctx); err != nil {
		return err
	}
	return f.startOver(ctx)
}

// startOver lists every record, and so gets what the journal and the markers that were last heard tell of.
func (f *Follower[C]) startOver(ctx context.Context) error {
	f.reached = max(f.reached, f.journal.index)
	for _, index := range f.markers {
		f.reached = max(f.reached, index)
	}
	if err := f.Relist(ctx); err != nil {
		return err
	}

	// Unless the journal has outrun this reader, it has lost what the reader has seen.
	_, hasPlace := f.journal.after(f.place.end())
	f.rewound = f.rewound || (!hasPlace && !f.hasOutrun())
	f.moveToEnd()
	maps.Copy(f.followed, f.markers)
	return nil
}

func (f *Follower[C]) moveToEnd() {
	f.place = Journal[C]{Dropped: f.journal.end(), index: f.journal.index}
}

// CatchUp reads every change that has been announced by now. After Announce, either this node has thus
// read another's change, or that one will read this node's in its own CatchUp.
func (f *Follower[C]) CatchUp(ctx context.Context) error {
	if err := f.hearLeader(ctx); err != nil {
		return err
	}
	return f.followHeard(ctx)
}

// Follow reads the changes that have been heard of.
func (f *Follower[C]) Follow(ctx context.Context) error {
	// Only the leader can tell a server that lags, or an answer that is late, from a restored snapshot.
	if f.journal.index < f.place.index {
		return f.CatchUp(ctx)
	}
	return f.followHeard(ctx)
}

func (f *Follower[C]) followHeard(ctx context.Context) error {
	changes, hasPlace := f.journal.after(f.place.end())
	if !hasPlace {
		return f.startOver(ctx)
	}
	if err := f.takeIn(ctx, changes); err != nil {
		return err
	}
	f.moveToEnd()
	return f.followMarkers(ctx)
}

// hasOutrun reports whether the journal has only changes that were announced after the reader's place.
// After a restore, it has older ones, or too few to have dropped any.
func (f *Follower[C]) hasOutrun() bool {
	j := f.journal
	return j.Dropped != 0 && len(j.Changes) > 0 && j.Changes[0].stamp().Index > f.place.index
}

// takeIn applies changes, and reads the variables of those that say too little.
func (f *Follower[C]) takeIn(ctx context.Context, changes []C) error {
	channel := f.replica.Channel()
	unread := map[string]uint64{}
	for _, c := range changes {
		path := channel.Path(c.Key())
		index := c.stamp().Index
		if index <= max(f.replica.IndexAt(path), unread[path]) {
			continue
		}
		applied := f.replica.Apply(path, c)
		if !applied {
			unread[path] = index
			continue
		}
		delete(unread, path)
		f.reached = max(f.reached, index)
	}
	return f.readChanged(ctx, unread)
}

// followMarkers lists the shards whose markers have changed.
func (f *Follower[C]) followMarkers(ctx context.Context) error {
	for _, shard := range slices.Sorted(maps.Keys(f.markers)) {
		index := f.markers[shard]
		if !isShard(shard) || index == f.followed[shard] {
			continue
		}
		f.reached = max(f.reached, index)
		if err := f.relist(ctx, f.replica.Channel().shardDir(shard)); err != nil {
			return err
		}
		f.followed[shard] = index
	}
	return nil
}
