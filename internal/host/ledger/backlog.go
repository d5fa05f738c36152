package ledger

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// backlog holds the stale flows that calls have left for a helper process to delete. It
// is made on first use, and the directory is its own lock.
const backlog Folder = "flows"

func (s Store) backlogDir() string { return filepath.Join(s.Dir, string(backlog)) }

func (s Store) createBacklogDir() error {
	err := os.Mkdir(s.backlogDir(), 0o700)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return s.IOError(err)
}

// PutStaleFlows adds to the backlog. It needs no lock.
func (s Store) PutStaleFlows(stale model.StaleFlows) error {
	if err := s.createBacklogDir(); err != nil {
		return err
	}
	return s.Write(s.path(backlog, fmt.Sprintf("%s-%d", timeName(Now()), os.Getpid())), config.Marshal(stale))
}

// timeName sorts as the times do.
func timeName(t time.Duration) string { return fmt.Sprintf("%020d", max(t, 0)) }

// BacklogUnattended reports whether there is a backlog on which nobody is at work.
func (s Store) BacklogUnattended() bool {
	list, _ := names[string](s, backlog)
	return len(list) > 0 && !Held(s.backlogDir())
}

// WorkOffBacklog passes the backlog to evict, oldest first, until there is none or someone
// else is at work on it. What evict has returned from is deleted, even after an error:
// every later call would otherwise meet that again. Each round first waits for gather, so
// that it serves the calls that follow as well.
func (s Store) WorkOffBacklog(gather time.Duration, evict func(Store, []model.StaleFlows) error) (err error) {
	// Looking again without the lock finds what a call has added while it was held.
	for more := true; more && s.BacklogUnattended(); {
		var roundErr error
		more, roundErr = s.workOff(gather, evict)
		err = errors.Join(err, roundErr)
	}
	return err
}

func (s Store) workOff(gather time.Duration, evict func(Store, []model.StaleFlows) error) (more bool, err error) {
	dir, err := os.Open(s.backlogDir())
	if err != nil {
		return false, s.IOError(err)
	}
	defer dir.Close()
	if unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return true, nil // its holder may only have been looking
	}
	time.Sleep(gather)
	list, err := names[string](s, backlog)
	var all []model.StaleFlows
	for _, name := range list {
		if stale := load[model.StaleFlows](s.path(backlog, name)); stale != nil {
			all = append(all, *stale)
		}
	}
	evictErr := evict(s, all)
	for _, name := range list {
		err = errors.Join(err, s.Remove(s.path(backlog, name)))
	}
	// No name is used twice, so nothing else would remove what a killed writer has left.
	files, _ := files.Names(s.backlogDir())
	for _, file := range files {
		if path, temporary := strings.CutSuffix(file, writer.Suffix); temporary && file < timeName(Now()-time.Minute) {
			writer.RemoveTemp(filepath.Join(s.backlogDir(), path))
		}
	}
	return err == nil, errors.Join(evictErr, err)
}

func (s Store) helperPath() string { return filepath.Join(s.Dir, "helper.pid") }

// LastHelper returns the ID of the helper process that ended last, or 0.
func (s Store) LastHelper() int {
	text, _ := files.ReadRaw(s.helperPath())
	pid, _ := strconv.Atoi(string(text))
	return pid
}

// PutLastHelper needs no lock: a torn file only names no process.
func (s Store) PutLastHelper(pid int) error {
	return files.WriteRaw(s.helperPath(), unix.O_CREAT|unix.O_TRUNC, strconv.AppendInt(nil, int64(pid), 10))
}
