// Package ledger is the store from which the desired state is derived.
// docs/records.md describes the files.
package ledger

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// DefaultDir is on a tmpfs, so records end with the kernel state they describe.
const DefaultDir = "/run/nomad-bridge-cni"

// Folder is a directory of the store. Records are on two, so that a DEL needs no
// free space to say that it has begun.
type Folder string

const (
	// Ready holds finished attachments, and changes only under the host lock.
	Ready Folder = "attachments"
	// Pending holds attachments with an ADD or DEL under way. If no process has
	// the attachment's lock, the call died, and the attachment is to be undone.
	Pending Folder = "pending"

	networks   Folder = "networks"
	hostLinks  Folder = "hostlinks"
	unrecorded Folder = "guests"
	locks      Folder = "locks"
)

// Store is the state directory.
type Store struct {
	Dir string
	// Durable holds what must outlast a reboot. It is empty for DefaultDurable.
	Durable string
}

// Create makes the directories if they are missing.
func (s Store) Create() error {
	folders := []Folder{Ready, Pending, networks, hostLinks, unrecorded, locks}
	for _, folder := range folders {
		if err := os.MkdirAll(filepath.Join(s.Dir, string(folder)), 0o700); err != nil {
			return s.IOError(err)
		}
	}
	return nil
}

// HostLock returns the path of the host-wide lock.
func (s Store) HostLock() string { return filepath.Join(s.Dir, "host.lock") }

// AttachmentLock returns the path of one attachment's lock.
func (s Store) AttachmentLock(key model.Key) string {
	return filepath.Join(s.LockDir(), string(key))
}

// NetworkLock returns the path of the lock over a network's host-side links.
func (s Store) NetworkLock(name string) string { return filepath.Join(s.LockDir(), name) }

// LockDir returns the directory of the attachments' and networks' locks.
func (s Store) LockDir() string { return filepath.Join(s.Dir, string(locks)) }

// Held reports whether someone holds the lock at path. It creates no file.
func Held(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}

func (s Store) path(folder Folder, name string) string {
	return filepath.Join(s.Dir, string(folder), name+".json")
}

// names lists the files of a folder in order, without their extension.
func names[T ~string](s Store, folder Folder) (list []T, err error) {
	entries, err := files.Names(filepath.Join(s.Dir, string(folder)))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, s.IOError(err)
	}
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry, ".json"); ok {
			list = append(list, T(name))
		}
	}
	slices.Sort(list)
	return list, nil
}

// loadAll returns whatever get can read of a folder.
func loadAll[T any](s Store, folder Folder, get func(name string) *T) (all []T, err error) {
	list, err := names[string](s, folder)
	for _, name := range list {
		if value := get(name); value != nil {
			all = append(all, *value)
		}
	}
	return all, err
}

// load returns nil for a file that is missing or damaged.
func load[T any](path string) *T {
	value := new(T)
	if data, err := files.ReadRaw(path); err != nil || json.Unmarshal(data, value) != nil {
		return nil
	}
	return value
}

// writer needs the lock that covers each path.
var writer = files.Locked{Suffix: ".tmp"}

// Write replaces a file of the store atomically. It needs the lock that covers the path.
func (s Store) Write(path string, data []byte) error { return s.IOError(writer.Write(path, data)) }

// Remove deletes a file of the store, if it exists.
func (s Store) Remove(path string) error {
	writer.RemoveTemp(path)
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return s.IOError(err)
	}
	return nil
}

// IOError adds the fix to an error in reading or writing the store. It returns nil for nil.
func (s Store) IOError(err error) error {
	if err == nil {
		return nil
	}
	return cnierr.IO.Errorf("%w; make sure that %s is writable and has free space", err, s.Dir)
}

// WarmUp has encoding/json build its tables for the files that every ADD and DEL uses.
func WarmUp() {
	config.Marshal(networkV1{})
	config.Marshal(recordV1{})
	config.Marshal(&Digest{})
	model.Network{}.Revision()
	config.Marshal(model.StaleFlows{})
}
