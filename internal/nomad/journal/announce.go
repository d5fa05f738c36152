package journal

import (
	"context"
	"maps"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// patience is how long a writer competes for the journal. If a whole cluster writes at once,
// most give up, and mark their shards instead, which needs no check-and-set.
const patience = 500 * time.Millisecond

// NoteWrite keeps a change that this process has made, to be announced. It takes the place of an earlier
// one of the same record.
func (f *Follower[C]) NoteWrite(c C) {
	f.unannounced[c.Key()] = c
	f.reached = max(f.reached, c.stamp().Index)
}

// IsUnannounced reports whether the other nodes have yet to be told of a write of a record. The next change
// of that record must then not build on it.
func (f *Follower[C]) IsUnannounced(k Key) bool {
	_, waiting := f.unannounced[k]
	return waiting
}

// Announce tells every reader of the writes of this process, if it has not yet done so. alwaysMark is
// for a channel with readers that follow only the markers.
func (f *Follower[C]) Announce(ctx context.Context, alwaysMark bool) error {
	if len(f.unannounced) == 0 {
		return nil
	}
	channel := f.replica.Channel()
	changes := slices.Collect(maps.Values(f.unannounced))
	appended, err := compete(ctx, channel, changes)
	if err != nil {
		return err
	}

	// While there is no marker, a wait for one ends at any write.
	needsMarker := !appended || alwaysMark || len(f.markers) == 0
	if needsMarker {
		if err := markShards(ctx, channel, changes); err != nil {
			return err
		}
	}
	clear(f.unannounced)
	return nil
}

// compete tries to append to the journal until its patience ends.
func compete[C Change[C]](ctx context.Context, c Channel, changes []C) (appended bool, err error) {
	start := time.Now()
	for attempt := 0; time.Since(start) < patience; attempt++ {
		appended, err := appendTo(ctx, c, changes)
		if appended || err != nil {
			return appended, err
		}
		if err := nomad.Pause(ctx, c.Rand, attempt); err != nil {
			return false, err
		}
	}
	return false, nil
}

// markShards has every reader list the shards of these changes.
func markShards[C Change[C]](ctx context.Context, c Channel, changes []C) error {
	var changed []string
	for _, change := range changes {
		changed = model.Union(changed, change.Key().shard)
	}
	for _, shard := range changed {
		if _, err := c.Touch(ctx, c.MarkerPath(shard), map[string]string{}); err != nil {
			return err
		}
	}
	return nil
}
