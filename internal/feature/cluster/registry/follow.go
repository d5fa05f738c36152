package registry

import (
	"context"
	"maps"
	"slices"
)

// following is how far a Directory has followed the journal and the markers.
type following struct {
	// journal and markers are the latest that have been heard of.
	journal Journal
	markers Markers

	// place is the journal whose changes have all been taken in, without those changes.
	place Journal
	// followed has the index that each marker had before its shard was last listed.
	followed Markers
	// rewound means that the servers have gone back in time, and that Rewound has yet to say so.
	rewound bool
}

// HearJournal takes what AwaitJournal has returned, and reports whether Follow has anything to do.
func (d *Directory) HearJournal(j Journal) (news bool) {
	d.journal = j
	return !j.SameAs(d.place)
}

// HearMarkers takes what AwaitMarkers has returned.
func (d *Directory) HearMarkers(markers Markers) { d.markers = markers }

// Rewound reports, once, that the servers have been found to have lost some of what they had.
func (d *Directory) Rewound() bool {
	rewound := d.rewound
	d.rewound = false
	return rewound
}

// hearLeader gets the journal and the markers as they are now.
func (d *Directory) hearLeader(ctx context.Context) error {
	j, err := d.readJournal(ctx)
	if err != nil {
		return err
	}
	markers, index, err := d.markersAt(ctx, d.Store, 0)
	if err != nil {
		return err
	}
	d.journal = j
	d.markers = markers
	d.reached = max(d.reached, index)
	return nil
}

// Refresh reads every node as it is now. What it has read stays known after an error.
func (d *Directory) Refresh(ctx context.Context) error {
	if err := d.hearLeader(ctx); err != nil {
		return err
	}
	err := d.startOver(ctx)
	d.hasRefreshed = d.hasRefreshed || err == nil
	return err
}

// startOver lists every node, and so gets what the journal and the markers that were last heard tell of.
func (d *Directory) startOver(ctx context.Context) error {
	d.reached = max(d.reached, d.journal.index)
	for _, index := range d.markers {
		d.reached = max(d.reached, index)
	}
	if err := d.Relist(ctx); err != nil {
		return err
	}

	// Unless the journal has outrun this reader, it has lost what the reader has seen.
	_, hasPlace := d.journal.after(d.place.end())
	d.rewound = d.rewound || (!hasPlace && !d.hasOutrun())
	d.moveToEnd()
	call := d.followed[callMarker] // A roll call is still to be answered.
	maps.Copy(d.followed, d.markers)
	d.followed[callMarker] = call
	return nil
}

func (d *Directory) moveToEnd() { d.place = Journal{Dropped: d.journal.end(), index: d.journal.index} }

// CatchUp reads every change that has been announced by now. After Announce, either this node has thus
// read another's change, or that one will read this node's in its own CatchUp.
func (d *Directory) CatchUp(ctx context.Context) error {
	if err := d.hearLeader(ctx); err != nil {
		return err
	}
	return d.followHeard(ctx)
}

// Follow reads the changes that have been heard of.
func (d *Directory) Follow(ctx context.Context) error {
	// Only the leader can tell a server that lags, or an answer that is late, from a restored snapshot.
	if d.journal.index < d.place.index {
		return d.CatchUp(ctx)
	}
	return d.followHeard(ctx)
}

func (d *Directory) followHeard(ctx context.Context) error {
	changes, hasPlace := d.journal.after(d.place.end())
	if !hasPlace {
		return d.startOver(ctx)
	}
	if err := d.takeIn(ctx, changes); err != nil {
		return err
	}
	d.moveToEnd()
	return d.followMarkers(ctx)
}

// hasOutrun reports whether the journal has only changes that were announced after the reader's place.
// After a restore, it has older ones, or too few to have dropped any.
func (d *Directory) hasOutrun() bool {
	j := d.journal
	return j.Dropped != 0 && len(j.Changes) > 0 && j.Changes[0].Index > d.place.index
}

// takeIn applies changes, and reads the variables of those that say too little.
func (d *Directory) takeIn(ctx context.Context, changes []change) error {
	unread := map[string]uint64{}
	for _, c := range changes {
		path := d.NodePath(c.Subnet)
		if c.Index <= max(d.entries[path].index, unread[path]) {
			continue
		}
		rec, known := c.applyTo(d.entries[path])
		if !known {
			unread[path] = c.Index
			continue
		}
		delete(unread, path)
		_ = d.note(path, reading{version: version{rec, c.Index}}) // It fails only for a failed read.
	}
	return d.readChanged(ctx, unread)
}

// followMarkers lists the shards whose markers have changed.
func (d *Directory) followMarkers(ctx context.Context) error {
	for _, shard := range slices.Sorted(maps.Keys(d.markers)) {
		index := d.markers[shard]
		if !isShard(shard) || index == d.followed[shard] {
			continue
		}
		d.reached = max(d.reached, index)
		if err := d.relist(ctx, d.nodesDir()+shard+"/"); err != nil {
			return err
		}
		d.followed[shard] = index
	}
	return nil
}
