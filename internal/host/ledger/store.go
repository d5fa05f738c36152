package ledger

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// DefaultDir is on a tmpfs, so records end with the kernel state they describe.
const DefaultDir = "/run/nomad-bridge-cni"

// Folder is a directory of the store. Records are kept in two, so that a DEL can say that it has
// begun with a hard link, which needs no free space.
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

// These folders are made on first use.
const (
	// Reattaching holds a copy of each record whose container is being attached to a new
	// namespace. It changes only under ReattachLock.
	Reattaching Folder = "reattaching"

	backlog Folder = "flows"
	tasks   Folder = "tasks"
)

// Store is the state directory.
type Store struct {
	Dir string
	// Durable holds what must outlast a reboot. It is empty for DefaultDurable.
	Durable string
}

// Create makes the directories if they are missing.
func (s Store) Create() error {
	for _, folder := range []Folder{Ready, Pending, networks, hostLinks, unrecorded, locks} {
		if err := s.createFolder(folder); err != nil {
			return err
		}
	}
	return nil
}

func (s Store) createFolder(folder Folder) error { return s.IOError(os.MkdirAll(s.dir(folder), 0o700)) }

func (s Store) dir(folder Folder) string { return filepath.Join(s.Dir, string(folder)) }

func (s Store) path(folder Folder, name string) string {
	return filepath.Join(s.Dir, string(folder), name+".json")
}

// names lists the JSON files of a folder in order, without their extension.
func names[T ~string](s Store, folder Folder) (list []T, err error) {
	entries, err := files.Names(s.dir(folder))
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

// load decodes a JSON file. It returns nil for one that is missing or damaged.
func load[T any](path string) *T {
	data, err := files.ReadRaw(path)
	if err != nil {
		return nil
	}
	value := new(T)
	if err := json.Unmarshal(data, value); err != nil {
		return nil
	}
	return value
}

// loadOrZero is load with the zero value in place of nil.
func loadOrZero[T any](path string) (value T) {
	if loaded := load[T](path); loaded != nil {
		return *loaded
	}
	return value
}

// writer gives each file's temporary copy a fixed name, so two processes must not write one path at once.
var writer = files.Locked{Suffix: ".tmp"}

// Write replaces a file of the store atomically. It needs the lock that covers the path.
func (s Store) Write(path string, data []byte) error { return s.IOError(writer.Write(path, data)) }

// Remove deletes a file of the store, if it exists.
func (s Store) Remove(path string) error {
	writer.RemoveTemp(path)
	return s.IOError(removeIfExists(path))
}

func removeIfExists(path string) error {
	err := os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// HashedName returns a file name that stands for a text of any length and with any characters.
func HashedName(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

// IOError adds the fix to an error in reading or writing the store. It returns nil for nil.
func (s Store) IOError(err error) error { return ioError(s.Dir, err) }

func ioError(dir string, err error) error {
	if err == nil {
		return nil
	}
	return cnierr.IO.Errorf("%w; make sure that %s is writable and has free space", err, dir)
}

// WarmUp has encoding/json build its tables for the files that every ADD and DEL uses.
func WarmUp() {
	config.Marshal(networkV1{})
	config.Marshal(recordV1{})
	config.Marshal(&Digest{})
	model.Network{}.Revision()
	config.Marshal(model.StaleFlows{})
}
