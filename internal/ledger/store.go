package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
)

// DefaultDir is on a tmpfs, so records end with the kernel state they describe.
const DefaultDir = "/run/nomad-bridge-cni"

// Shelf is a directory of records. A record's shelf is its state, so that a DEL
// needs no free space to say that it has begun.
type Shelf string

const (
	// Ready holds finished attachments, and changes only under the host lock.
	Ready Shelf = "attachments"
	// Pending holds attachments with an ADD or DEL under way. If no process has
	// the attachment's lock, the call died, and the attachment is to be undone.
	Pending Shelf = "pending"

	networks  Shelf = "networks"
	hostLinks Shelf = "hostlinks"
	guests    Shelf = "guests"
	locks     Shelf = "locks"
)

// Store is the state directory.
type Store struct{ Dir string }

// Create makes the directories if they are missing.
func (s Store) Create() error {
	shelves := []Shelf{Ready, Pending, networks, hostLinks, guests, locks}
	for _, shelf := range shelves {
		if err := os.MkdirAll(filepath.Join(s.Dir, string(shelf)), 0o700); err != nil {
			return s.ioError(err)
		}
	}
	return nil
}

// HostLock returns the path of the host-wide lock.
func (s Store) HostLock() string { return filepath.Join(s.Dir, "host.lock") }

// AttachmentLock returns the path of one attachment's lock.
func (s Store) AttachmentLock(key Key) string {
	return filepath.Join(s.Dir, string(locks), string(key))
}

// NetworkLock returns the path of the lock over a network's host-side links.
func (s Store) NetworkLock(name string) string { return filepath.Join(s.Dir, string(locks), name) }

func (s Store) path(shelf Shelf, name string) string {
	return filepath.Join(s.Dir, string(shelf), name+".json")
}

// Get returns a record, or nil if there is none.
func (s Store) Get(shelf Shelf, key Key) (*Record, error) {
	data, err := os.ReadFile(s.path(shelf, string(key)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	r, err := Decode(data)
	if err == nil && r.Key() != key {
		r, err = nil, fmt.Errorf("%w: it describes %s", ErrDamaged, r.Key())
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", s.path(shelf, string(key)), err)
	}
	return r, nil
}

// Has reports whether there is a record, whole or damaged.
func (s Store) Has(shelf Shelf, key Key) bool {
	_, err := os.Lstat(s.path(shelf, string(key)))
	return err == nil
}

// Recorded reports whether an attachment has a record on either shelf.
func (s Store) Recorded(key Key) bool { return s.Has(Ready, key) || s.Has(Pending, key) }

// Put stores a record atomically.
func (s Store) Put(shelf Shelf, r *Record) error {
	return s.write(s.path(shelf, string(r.Key())), config.Marshal(r))
}

// Delete removes a record if it exists.
func (s Store) Delete(shelf Shelf, key Key) error { return s.remove(s.path(shelf, string(key))) }

// Keys lists a shelf.
func (s Store) Keys(shelf Shelf) ([]Key, error) {
	entries, err := os.ReadDir(filepath.Join(s.Dir, string(shelf)))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, s.ioError(err)
	}
	var keys []Key
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".json"); ok {
			keys = append(keys, Key(name))
		}
	}
	return keys, nil
}

// All reads a shelf, and lists apart the records that cannot be read.
func (s Store) All(shelf Shelf) (records []*Record, damaged []Key, err error) {
	keys, err := s.Keys(shelf)
	for _, key := range keys {
		if r, err := s.Get(shelf, key); err != nil {
			damaged = append(damaged, key)
		} else if r != nil {
			records = append(records, r)
		}
	}
	return records, damaged, err
}

// BeginRemoval puts a ready record on the Pending shelf as well, so that some
// later call finishes the job if this one cannot. It needs no free space.
func (s Store) BeginRemoval(key Key) error {
	err := os.Link(s.path(Ready, string(key)), s.path(Pending, string(key)))
	if errors.Is(err, fs.ErrExist) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return s.ioError(err)
}

// Postpone keeps other attachments' calls from retrying a pending record for d.
func (s Store) Postpone(key Key, d time.Duration) {
	until := time.Now().Add(d)
	_ = os.Chtimes(s.path(Pending, string(key)), until, until) // failing only brings the retry forward
}

// Postponed reports whether Postpone is in effect.
func (s Store) Postponed(key Key) bool {
	info, err := os.Stat(s.path(Pending, string(key)))
	return err == nil && info.ModTime().After(time.Now())
}

// Network returns the latest description of a network, or nil.
func (s Store) Network(name string) *Network {
	n := load[Network](s.path(networks, name))
	if n == nil || n.Version != Version || n.Name != name {
		return nil
	}
	return n
}

// Networks returns the latest description of every network, by name.
func (s Store) Networks() ([]Network, error) {
	names, err := s.Keys(networks)
	slices.Sort(names)
	var all []Network
	for _, name := range names {
		if n := s.Network(string(name)); n != nil {
			all = append(all, *n)
		}
	}
	return all, err
}

// PutNetwork stores the latest description of a network.
func (s Store) PutNetwork(n Network) error {
	return s.write(s.path(networks, n.Name), config.Marshal(n))
}

// DeleteNetwork forgets a network. Records keep their own copies.
func (s Store) DeleteNetwork(name string) error { return s.remove(s.path(networks, name)) }

// load returns nil for a file that is missing or damaged.
func load[T any](path string) *T {
	value := new(T)
	if data, err := os.ReadFile(path); err != nil || json.Unmarshal(data, value) != nil {
		return nil
	}
	return value
}

// write needs the lock that covers path, since its temporary name is fixed: what
// a killed writer leaves goes with the next write or remove.
func (s Store) write(path string, data []byte) error {
	err := os.WriteFile(path+".tmp", data, 0o600)
	if err == nil {
		err = os.Rename(path+".tmp", path)
	}
	if err != nil {
		_ = os.Remove(path + ".tmp")
	}
	return s.ioError(err)
}

func (s Store) remove(path string) error {
	_ = os.Remove(path + ".tmp")
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return s.ioError(err)
	}
	return nil
}

func (s Store) ioError(err error) error {
	if err == nil {
		return nil
	}
	return cnierr.IO.Errorf("%w; make sure that %s is writable and has free space", err, s.Dir)
}
