package journal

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

// Reading is the outcome of one read.
type Reading struct {
	Path string
	nomad.Variable
	Err error
}

// ReadAll reads one or more variables side by side.
func ReadAll(paths []string, read func(path string) (nomad.Variable, error)) []Reading {
	found := make([]Reading, len(paths))
	readOne := func(i int) {
		v, err := read(paths[i])
		found[i] = Reading{paths[i], v, err}
	}
	var others sync.WaitGroup
	for i := 1; i < len(paths); i++ {
		others.Go(func() { readOne(i) })
	}
	readOne(0)
	others.Wait()
	return found
}

func (f *Follower[C]) take(path string, v nomad.Variable) {
	f.replica.Take(path, v)
	f.reached = max(f.reached, v.Index)
}

// Reread takes in one variable as a store has it now.
func (f *Follower[C]) Reread(ctx context.Context, store Store, path string) error {
	v, err := store.Read(ctx, path)
	if err == nil {
		f.take(path, v)
	}
	return err
}

// readChanged reads those of the variables that have other indexes than the replica has.
func (f *Follower[C]) readChanged(ctx context.Context, indexes map[string]uint64) (err error) {
	maps.DeleteFunc(indexes, func(path string, index uint64) bool { return f.replica.IndexAt(path) == index })
	channel := f.replica.Channel()
	read := func(path string) (nomad.Variable, error) {
		v, err := channel.ReadAtLeast(ctx, path, indexes[path])
		if err == nil && v.Index < indexes[path] {
			err = fmt.Errorf("%s has changed while it was read: %w", path, nomad.ErrConflict)
		}
		return v, err
	}
	for batch := range slices.Chunk(slices.Sorted(maps.Keys(indexes)), max(1, channel.Readers)) {
		for _, found := range ReadAll(batch, read) {
			if found.Err == nil {
				f.take(found.Path, found.Variable)
			}
			err = cmp.Or(err, found.Err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// relist lists the variables below prefix, and reads those that have changed.
func (f *Follower[C]) relist(ctx context.Context, prefix string) error {
	listed, index, err := askAtLeast(f.replica.Channel(), f.reached, func(store Store) (map[string]uint64, uint64, error) {
		return store.Await(ctx, prefix, 0)
	})
	if err != nil {
		return err
	}
	f.reached = index

	for path := range f.replica.Paths() {
		if _, exists := listed[path]; !exists && strings.HasPrefix(path, prefix) {
			f.take(path, nomad.Variable{})
		}
	}
	return f.readChanged(ctx, listed)
}

// Relist lists every record, and reads those that have changed. It finds what nobody has announced.
func (f *Follower[C]) Relist(ctx context.Context) error {
	return f.relist(ctx, f.replica.Channel().RecordsDir())
}
