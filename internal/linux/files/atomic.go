package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Replace replaces path, and needs no lock. Its temporary file is hidden and has a
// random name, so one that a killed writer leaves stays there.
func Replace(path string, data []byte, perm fs.FileMode) error {
	temp, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*.tmp")
	if err != nil {
		return err
	}
	return commit(temp, path, data, func() error { return temp.Chmod(perm) })
}

// Locked writes private files for a caller that holds a lock over each path. The
// temporary name is fixed, so what a killed writer leaves goes with the next
// Write or RemoveTemp.
type Locked struct {
	// Suffix turns a path into that of its temporary file. It must not be empty.
	Suffix string
	// Sync makes a write outlast a power cut.
	Sync bool
}

// Write replaces path.
func (l Locked) Write(path string, data []byte) error {
	if l.Sync {
		return l.writeAndSync(path, data)
	}
	err := WriteRaw(path+l.Suffix, os.O_CREATE|os.O_TRUNC, data)
	if err == nil {
		err = os.Rename(path+l.Suffix, path)
	}
	if err != nil {
		l.RemoveTemp(path)
	}
	return err
}

func (l Locked) writeAndSync(path string, data []byte) error {
	temp, err := os.OpenFile(path+l.Suffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := commit(temp, path, data, temp.Sync); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// RemoveTemp removes what a killed writer of path left, if anything.
func (l Locked) RemoveTemp(path string) { _ = os.Remove(path + l.Suffix) }

// commit fills temp and renames it to path, or else removes it.
func commit(temp *os.File, path string, data []byte, beforeClose func() error) error {
	_, err := temp.Write(data)
	err = errors.Join(err, beforeClose())
	err = errors.Join(err, temp.Close())
	if err == nil {
		err = os.Rename(temp.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(temp.Name()))
	}
	return nil
}
