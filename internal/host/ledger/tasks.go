package ledger

import (
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/lock"
)

// A transaction may leave work for after the host lock, such as ending the connections that new
// rules forbid. If its process dies first, the rules look right, and nothing in the kernel says
// that the work is still due. So the process holds a lock file until the work is done. A file that
// nobody holds tells the next call to make up for it.

// BeginTasks notes that this process has work to do after the host lock. The caller must still hold
// that lock. Once the work is done, it calls Remove on the lock that is returned. To leave the work
// to the next call, it calls Release instead.
func (s Store) BeginTasks() (*lock.Lock, error) {
	if err := s.createFolder(tasks); err != nil {
		return nil, err
	}
	held, err := lock.Try(filepath.Join(s.dir(tasks), model.NewTag()))
	return held, s.IOError(err)
}

// HasTasks reports whether any work that follows a transaction is under way, or has been left undone.
func (s Store) HasTasks() bool {
	list, _ := files.Names(s.dir(tasks)) // without the directory there is none
	return len(list) > 0
}

// AbandonedTasks returns the paths of the lock files whose work nobody is doing.
func (s Store) AbandonedTasks() (paths []string) {
	list, _ := files.Names(s.dir(tasks)) // without the directory there is none
	for _, name := range list {
		path := filepath.Join(s.dir(tasks), name)
		if Held(path) {
			continue
		}
		// Its process may have finished since the directory was read.
		if _, err := os.Lstat(path); err == nil {
			paths = append(paths, path)
		}
	}
	return paths
}
