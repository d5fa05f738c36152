package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

// Now returns the time since boot. Records go by it, because unlike the clock it
// never steps.
func Now() time.Duration {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &ts) // it cannot fail for this clock
	return time.Duration(ts.Nano())
}

// Get returns a record, or nil if there is none. Any error wraps ErrDamaged.
func (s Store) Get(folder Folder, key model.Key) (*model.Attachment, error) {
	path := s.path(folder, string(key))
	data, err := files.ReadRaw(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	rec, err := decodeRecord(folder, data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if rec.Key() != key {
		return nil, fmt.Errorf("%s: %w: it describes %s", path, ErrDamaged, rec.Key())
	}
	return rec, nil
}

// Latest returns the record that knows most of an attachment, or nil. That is the Pending one if it
// has a result or is the only one. The error tells of damage, and only if neither can be read.
func (s Store) Latest(key model.Key) (*model.Attachment, error) {
	ready, readyErr := s.Get(Ready, key)
	pending, pendingErr := s.Get(Pending, key)
	switch {
	case pending != nil && pending.Result != nil:
		return pending, nil
	case ready != nil:
		return ready, nil
	case pending != nil:
		return pending, nil
	}
	return nil, cmp.Or(readyErr, pendingErr)
}

// Has reports whether there is a record, whole or damaged.
func (s Store) Has(folder Folder, key model.Key) bool {
	_, err := os.Lstat(s.path(folder, string(key)))
	return err == nil
}

// Recorded reports whether an attachment has a record in Ready or in Pending.
func (s Store) Recorded(key model.Key) bool { return s.Has(Ready, key) || s.Has(Pending, key) }

// Put stores a record in the folder of its phase.
func (s Store) Put(rec *model.Attachment) error {
	folder := Pending
	if rec.Phase == model.Attached || rec.Phase == model.Dead {
		folder = Ready
	}
	return s.Write(s.path(folder, string(rec.Key())), encodeRecord(rec))
}

// PutReattaching stores a copy of a record in the Reattaching folder.
func (s Store) PutReattaching(rec *model.Attachment) error {
	if err := s.createFolder(Reattaching); err != nil {
		return err
	}
	return s.Write(s.path(Reattaching, string(rec.Key())), encodeRecord(rec.In(model.Attached)))
}

// Delete removes a record if it exists.
func (s Store) Delete(folder Folder, key model.Key) error {
	return s.Remove(s.path(folder, string(key)))
}

// DeleteDamaged removes a record if it cannot be read.
func (s Store) DeleteDamaged(folder Folder, key model.Key) error {
	if _, damage := s.Get(folder, key); damage != nil {
		return s.Delete(folder, key)
	}
	return nil
}

// Keys lists a folder.
func (s Store) Keys(folder Folder) ([]model.Key, error) { return names[model.Key](s, folder) }

// All reads a folder, newest first, and lists apart the records that cannot be read.
func (s Store) All(folder Folder) (records []*model.Attachment, damaged []model.Key, err error) {
	keys, err := s.Keys(folder)
	records, damaged = s.getAll(folder, keys)
	return records, damaged, err
}

func (s Store) getAll(folder Folder, keys []model.Key) (records []*model.Attachment, damaged []model.Key) {
	for _, key := range keys {
		rec, err := s.Get(folder, key)
		if err != nil {
			damaged = append(damaged, key)
		}
		if rec != nil {
			records = append(records, rec)
		}
	}
	slices.SortStableFunc(records, func(a, b *model.Attachment) int { return cmp.Compare(b.Order, a.Order) })
	return records, damaged
}

// BeginRemoval puts a ready record in the Pending folder as well, so that some
// later call finishes the job if this one cannot. It needs no free space.
func (s Store) BeginRemoval(key model.Key) error {
	err := os.Link(s.path(Ready, string(key)), s.path(Pending, string(key)))
	if errors.Is(err, fs.ErrExist) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return s.IOError(err)
}
