package registry

import "context"

// noteWritten takes in a write of this process, and keeps it to be announced.
func (d *Directory) noteWritten(path string, written version) {
	before := d.entries[path].latest
	if d.IsUnannounced(keyOf(written.Subnets[0])) {
		before = nil // Nobody has been told of that record.
	}
	d.NoteWrite(changeTo(written, before))
	d.note(path, reading{version: written})
}

// Announce tells every agent of the writes of this process, if it has not yet done so.
func (d *Directory) Announce(ctx context.Context) error {
	return d.Follower.Announce(ctx, d.hasRelease110())
}

// hasRelease110 reports whether a node runs that release, which follows only the markers.
func (d *Directory) hasRelease110() bool {
	for _, e := range d.entries {
		if holder := e.holder(); holder != nil && holder.IsRelease110() {
			return true
		}
	}
	return false
}
