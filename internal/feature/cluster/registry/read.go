package registry

import (
	"context"
	"iter"
	"maps"

	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// Journal is one version of the variable that has the latest changes. It holds about 90 starts or
// stops of containers.
type Journal = journal.Journal[change]

// AwaitJournal is journal.Await for the network's journal.
func (r Registry) AwaitJournal(ctx context.Context, after uint64) (Journal, uint64, error) {
	return journal.Await[change](ctx, r.Channel(), after)
}

// reading is the outcome of one read.
type reading struct {
	version
	err error
}

func decode(path string, v nomad.Variable) reading {
	rec, err := nomad.Decode[record](path, v)
	return reading{version{rec, v.Index}, err}
}

// read asks the leader for a record.
func (r Registry) read(ctx context.Context, path string) reading {
	return r.readAll(ctx, []string{path})[0]
}

// readAll asks the leader for some records at once.
func (r Registry) readAll(ctx context.Context, paths []string) (all []reading) {
	for _, found := range journal.ReadAll(paths, func(path string) (nomad.Variable, error) { return r.Store.Read(ctx, path) }) {
		if found.Err != nil {
			all = append(all, reading{err: found.Err})
		} else {
			all = append(all, decode(found.Path, found.Variable))
		}
	}
	return all
}

// replica is a directory as its follower sees it.
type replica struct{ *Directory }

func (r replica) Paths() iter.Seq[string]            { return maps.Keys(r.entries) }
func (r replica) IndexAt(path string) uint64         { return r.entries[path].index }
func (r replica) Take(path string, v nomad.Variable) { r.note(path, decode(path, v)) }

func (r replica) Apply(path string, c change) (applied bool) {
	rec, known := c.applyTo(r.entries[path])
	if known {
		r.note(path, reading{version: version{rec, c.Index}})
	}
	return known
}

// Refresh reads every node as it is now. What it has read stays known after an error.
func (d *Directory) Refresh(ctx context.Context) error {
	err := d.Follower.Refresh(ctx)
	d.hasRefreshed = d.hasRefreshed || err == nil
	return err
}

// Recheck reads the first few faulty variables again, since whoever mends one by hand announces nothing.
func (d *Directory) Recheck(ctx context.Context) error {
	const most = 20
	paths := d.faulty()
	for _, path := range paths[:min(most, len(paths))] {
		if err := d.Reread(ctx, d.anyServer(), path); err != nil {
			return err
		}
	}
	return nil
}
