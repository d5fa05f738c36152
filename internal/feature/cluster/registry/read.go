package registry

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/nomad"
)

// reading is the outcome of one read.
type reading struct {
	version
	err error
}

func readFrom(ctx context.Context, store nomad.Store, path string) (found reading) {
	found.record, found.index, found.err = nomad.Load[record](ctx, store, path)
	return found
}

// read asks the leader for a record.
func (r Registry) read(ctx context.Context, path string) reading { return readFrom(ctx, r.Store, path) }

// readAtLeast asks any server for a record, and the leader if that server has not yet got this index of it.
func (r Registry) readAtLeast(ctx context.Context, path string, index uint64) reading {
	found := readFrom(ctx, r.anyServer(), path)
	if found.err == nil && found.index < index {
		found = r.read(ctx, path)
	}
	if found.err == nil && found.index < index {
		found.err = fmt.Errorf("%s has changed while it was read: %w", path, nomad.ErrConflict)
	}
	return found
}

// readAll asks the leader for some records at once.
func (r Registry) readAll(ctx context.Context, paths []string) []reading {
	return sideBySide(paths, func(path string) reading { return r.read(ctx, path) })
}

func sideBySide(paths []string, read func(path string) reading) []reading {
	found := make([]reading, len(paths))
	var others sync.WaitGroup
	for i := 1; i < len(paths); i++ {
		others.Go(func() { found[i] = read(paths[i]) })
	}
	found[0] = read(paths[0])
	others.Wait()
	return found
}

// readChanged reads those of the variables that have other indexes than the directory has.
func (d *Directory) readChanged(ctx context.Context, indexes map[string]uint64) (err error) {
	maps.DeleteFunc(indexes, func(path string, index uint64) bool { return d.entries[path].index == index })
	read := func(path string) reading { return d.readAtLeast(ctx, path, indexes[path]) }
	for batch := range slices.Chunk(slices.Sorted(maps.Keys(indexes)), max(1, d.Readers)) {
		for i, found := range sideBySide(batch, read) {
			err = cmp.Or(err, d.note(batch[i], found))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// relist lists the variables below prefix, and reads those that have changed.
func (d *Directory) relist(ctx context.Context, prefix string) error {
	listed, index, err := d.anyServer().Await(ctx, prefix, 0)
	if err == nil && index < d.reached { // That server lags, or all have gone back in time.
		listed, index, err = d.Store.Await(ctx, prefix, 0)
	}
	if err != nil {
		return err
	}
	d.reached = index

	for path := range d.entries {
		if _, exists := listed[path]; !exists && strings.HasPrefix(path, prefix) {
			_ = d.note(path, reading{}) // It fails only for a failed read.
		}
	}
	return d.readChanged(ctx, listed)
}

// Relist lists every node, and reads those that have changed. It finds what nobody has announced.
func (d *Directory) Relist(ctx context.Context) error { return d.relist(ctx, d.nodesDir()) }

// Recheck reads the first few faulty variables again, since whoever mends one by hand announces nothing.
func (d *Directory) Recheck(ctx context.Context) error {
	const most = 20
	paths := d.faulty()
	for _, path := range paths[:min(most, len(paths))] {
		if err := d.note(path, readFrom(ctx, d.anyServer(), path)); err != nil {
			return err
		}
	}
	return nil
}
