package registry

import (
	"context"
	"maps"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// journalPatience is how long a writer competes for the journal. If a whole cluster writes at once,
// most give up, and mark their shards instead, which needs no check-and-set.
const journalPatience = 500 * time.Millisecond

// noteWritten takes in a write of this process, and keeps it to be announced.
func (d *Directory) noteWritten(path string, written version) error {
	before := d.entries[path].latest
	if _, waiting := d.unannounced[path]; waiting {
		before = nil // Nobody has been told of that record.
	}
	d.unannounced[path] = changeTo(written, before)
	return d.note(path, reading{version: written})
}

// Announce tells every agent of the writes of this process, if it has not yet done so.
func (d *Directory) Announce(ctx context.Context) error {
	if len(d.unannounced) == 0 {
		return nil
	}
	changes := slices.Collect(maps.Values(d.unannounced))
	appended, err := d.competeForJournal(ctx, changes)
	if err != nil {
		return err
	}

	// Release 1.1.0 follows only the markers. And while there is none, a wait for one ends at any write.
	needsMarker := !appended || slices.ContainsFunc(d.Nodes(), topology.Node.IsRelease110) || len(d.markers) == 0
	if needsMarker {
		if err := d.markShards(ctx, changes); err != nil {
			return err
		}
	}
	clear(d.unannounced)
	return nil
}

func (r Registry) competeForJournal(ctx context.Context, changes []change) (appended bool, err error) {
	start := time.Now()
	for attempt := 0; time.Since(start) < journalPatience; attempt++ {
		appended, err := r.appendToJournal(ctx, changes)
		if appended || err != nil {
			return appended, err
		}
		if err := nomad.Pause(ctx, r.Rand, attempt); err != nil {
			return false, err
		}
	}
	return false, nil
}
