package ledger

import (
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/model"
)

// Reattaching holds a copy of each record whose container is being attached to a new
// namespace. It is made on first use, and changes only under ReattachLock.
const Reattaching Folder = "reattaching"

// ReattachLock returns the path of the lock over that folder. It comes before all others.
func (s Store) ReattachLock() string { return filepath.Join(s.Dir, "reattach.lock") }

// PutReattaching stores a copy.
func (s Store) PutReattaching(rec *model.Attachment) error {
	if err := os.MkdirAll(filepath.Join(s.Dir, string(Reattaching)), 0o700); err != nil {
		return s.IOError(err)
	}
	return s.Write(s.path(Reattaching, string(rec.Key())), encodeRecord(rec.In(model.Attached)))
}
