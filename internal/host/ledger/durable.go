package ledger

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
)

// DefaultDurable is on disk, for the files of a feature that must outlast a reboot.
const DefaultDurable = "/var/lib/nomad-bridge-cni"

// WriteDurable replaces a file so that it outlasts a power cut, unless it has that content
// already. It makes the directory, and needs a lock over the path.
func WriteDurable(path string, data []byte) error {
	old, err := files.ReadRaw(path)
	if err == nil && bytes.Equal(old, data) {
		return nil
	}
	dir := filepath.Dir(path)
	if err := MakeDurableDir(dir); err != nil {
		return ioError(dir, err)
	}
	durableWriter := files.Locked{Suffix: ".tmp", Sync: true}
	return ioError(dir, durableWriter.Write(path, data))
}

// MakeDurableDir makes a directory and its parents so that they outlast a power cut.
func MakeDurableDir(dir string) error {
	_, err := os.Stat(dir)
	if !errors.Is(err, fs.ErrNotExist) {
		return err // which is nil if the directory exists
	}
	if err := MakeDurableDir(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return SyncPath(filepath.Dir(dir))
}

// SyncPath forces a file or a directory to the disk.
func SyncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// SyncFiles forces files, and their directories, to the disk. It passes over a file that is gone.
func SyncFiles(paths ...string) error {
	dirs := map[string]bool{}
	for _, path := range paths {
		err := SyncPath(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return cnierr.IO.Wrap(err)
		}
		dirs[filepath.Dir(path)] = true
	}
	for dir := range dirs {
		if err := SyncPath(dir); err != nil {
			return cnierr.IO.Wrap(err)
		}
	}
	return nil
}

// DurableDir returns the directory of the files that outlast a reboot.
func (s Store) DurableDir() string { return cmp.Or(s.Durable, DefaultDurable) }
