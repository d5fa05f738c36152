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

// tasks holds those files. It is made on first use.
const tasks Folder = "tasks"

func (s Store) tasksDir() string { return filepath.Join(s.Dir, string(tasks)) }

// BeginTasks notes that this process has work to do after the host lock, which it needs. Remove
// the lock that it returns once the work is done. Release it to leave the work to the next call.
func (s Store) BeginTasks() (*lock.Lock, error) {
	if err := os.MkdirAll(s.tasksDir(), 0o700); err != nil {
		return nil, s.IOError(err)
	}
	held, err := lock.Try(filepath.Join(s.tasksDir(), model.NewTag()))
	return held, s.IOError(err)
}

// AbandonedTasks returns the paths of the notes whose work nobody is doing.
func (s Store) AbandonedTasks() (paths []string) {
	names, _ := files.Names(s.tasksDir()) // without the directory there is none
	for _, name := range names {
		path := filepath.Join(s.tasksDir(), name)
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
