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

// The backlog holds the stale flows that calls have left for a helper process to delete. Each call
// adds a file of its own, which needs no lock. Whoever works the backlog off locks its directory.

func (s Store) backlogDir() string { return s.dir(backlog) }

// createBacklogDir does not make the store's own directory, if that is gone.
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
	name := fmt.Sprintf("%s-%d", timeName(Now()), os.Getpid())
	return s.Write(s.path(backlog, name), config.Marshal(stale))
}

// timeName spells a time so that the names sort as the times do.
func timeName(t time.Duration) string { return fmt.Sprintf("%020d", max(t, 0)) }

// BacklogUnattended reports whether there is a backlog on which nobody is at work.
func (s Store) BacklogUnattended() bool {
	list, _ := names[string](s, backlog)
	return len(list) > 0 && !Held(s.backlogDir())
}

// WorkOffBacklog passes the backlog to evict, oldest first, until it is empty or someone else is at
// work on it. Each round first waits for the time gather, so that it serves the calls that follow as
// well.
//
// What evict has been given is deleted even if it fails, since every later call would otherwise meet
// the same error.
func (s Store) WorkOffBacklog(gather time.Duration, evict func(Store, []model.StaleFlows) error) (err error) {
	// Looking again without the lock finds what a call has added while it was held.
	for s.BacklogUnattended() {
		goOn, roundErr := s.workOffRound(gather, evict)
		err = errors.Join(err, roundErr)
		if !goOn {
			break
		}
	}
	return err
}

// workOffRound serves the backlog once. goOn is false if its files cannot be listed or removed, so
// that another round would meet them again.
func (s Store) workOffRound(gather time.Duration, evict func(Store, []model.StaleFlows) error) (goOn bool, err error) {
	dir, err := os.Open(s.backlogDir())
	if err != nil {
		return false, s.IOError(err)
	}
	defer dir.Close()
	locked := tryLock(dir, unix.LOCK_EX) == nil
	if !locked {
		return true, nil // the lock's holder may only have been looking, so the caller looks again
	}
	time.Sleep(gather)

	list, storeErr := names[string](s, backlog)
	var all []model.StaleFlows
	for _, name := range list {
		if stale := load[model.StaleFlows](s.path(backlog, name)); stale != nil {
			all = append(all, *stale)
		}
	}
	evictErr := evict(s, all)
	for _, name := range list {
		storeErr = errors.Join(storeErr, s.Remove(s.path(backlog, name)))
	}
	s.removeAbandonedTemps()
	return storeErr == nil, errors.Join(evictErr, storeErr)
}

// removeAbandonedTemps removes the temporary files that killed writers have left in the backlog. No
// name is used twice there, so no later write would replace them.
func (s Store) removeAbandonedTemps() {
	aMinuteAgo := timeName(Now() - time.Minute)
	list, _ := files.Names(s.backlogDir())
	for _, name := range list {
		target, temporary := strings.CutSuffix(name, writer.Suffix)
		if temporary && name < aMinuteAgo {
			writer.RemoveTemp(filepath.Join(s.backlogDir(), target))
		}
	}
}

func (s Store) helperPath() string { return filepath.Join(s.Dir, "helper.pid") }

// LastHelper returns the ID of the helper process that ended last, or 0.
func (s Store) LastHelper() int {
	text, _ := files.ReadRaw(s.helperPath())
	pid, _ := strconv.Atoi(string(text))
	return pid
}

// PutLastHelper stores that ID. It needs no lock, since a half-written file merely names no process.
func (s Store) PutLastHelper(pid int) error {
	return files.WriteRaw(s.helperPath(), unix.O_CREAT|unix.O_TRUNC, strconv.AppendInt(nil, int64(pid), 10))
}
