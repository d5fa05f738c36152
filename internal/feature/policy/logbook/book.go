package logbook

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/pkg/lock"
)

const (
	formatVersion = 1
	// A book has at most so many flows and denials.
	maxFlows, maxDenials = 10_000, 8192
)

// Book is all that a node remembers of its traffic.
type Book struct {
	Version int `json:"version"`
	traffic.Record
	// Denials has the most recent first.
	Denials []Denial `json:"denials"`
}

// Denial is a denied flow, with the names, the rule and the mode of its time.
type Denial struct {
	inspect.DeniedFlow
	Last time.Time `json:"last"`
}

// bounded returns the book without what is too old or too much.
func (b Book) bounded(now time.Time) Book {
	b.Record = b.Since(now.Add(-traffic.Memory)).Limited(maxFlows, now)
	b.Denials = slices.DeleteFunc(slices.Clone(b.Denials), func(d Denial) bool { return now.Sub(d.Last) > tables.DropMemory })
	slices.SortStableFunc(b.Denials, func(x, y Denial) int { return y.Last.Compare(x.Last) })
	b.Denials = b.Denials[:min(len(b.Denials), maxDenials)]
	return b
}

// Files are the package's files. None exists on a host that has never had a policy.
type Files struct{ store ledger.Store }

// In returns those of a ledger.
func In(store ledger.Store) Files { return Files{store} }

func (f Files) bookPath() string { return filepath.Join(f.store.DurableDir(), "traffic.json") }
func (f Files) lockPath() string { return filepath.Join(f.store.Dir, "traffic.lock") }

// Lock keeps any other process from moving counts from the kernel into the book, so that none is missed or counted twice.
func (f Files) Lock(ctx context.Context) (*lock.Lock, error) {
	const patience = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return lock.Acquire(ctx, f.lockPath())
}

// Read returns the book. One that is missing or damaged is empty, and has not Begun.
func (f Files) Read() Book {
	var b Book
	data, _ := files.ReadRaw(f.bookPath()) // What cannot be read is no JSON either.
	if err := json.Unmarshal(data, &b); err != nil || b.Version != formatVersion {
		return Book{}
	}
	return b.bounded(time.Now())
}

// Write replaces the book. It needs the Lock.
func (f Files) Write(b Book) error {
	b.Version = formatVersion
	data, err := json.Marshal(b)
	if err == nil {
		err = os.MkdirAll(f.store.DurableDir(), 0o700)
	}
	if err == nil {
		err = bookWriter.Write(f.bookPath(), data)
	}
	if err != nil {
		return fmt.Errorf("store the flows: %w", err)
	}
	return nil
}

// bookWriter does not wait for the disk, since its caller may have the host lock.
var bookWriter = files.Locked{Suffix: ".tmp"}

// OlderThan reports whether the book has not been written for so long. So it is if there is none.
func (f Files) OlderThan(age time.Duration) bool {
	info, err := os.Stat(f.bookPath())
	return err != nil || time.Since(info.ModTime()) > age
}

// RemoveAll deletes every file.
func (f Files) RemoveAll() (err error) {
	bookWriter.RemoveTemp(f.bookPath())
	for _, path := range []string{f.bookPath(), f.lockPath(), f.departuresDir()} {
		if _, statErr := os.Lstat(path); !errors.Is(statErr, fs.ErrNotExist) { // A read-only disk would refuse even so.
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return err
}
