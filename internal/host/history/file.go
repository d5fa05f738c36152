package history

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Dir holds the log: a current file, the one before it, and an archive that keeps a fair
// share of the lines before those.
type Dir string

const (
	// DefaultDir is on disk, unlike the ledger.
	DefaultDir Dir = "/var/lib/nomad-bridge-cni"
	// OffSwitch is a file whose presence keeps every process from writing history.
	OffSwitch = "/etc/nomad-bridge-cni/history.off"
	// fileLimit is the size at which the current file takes the older one's place. It is
	// also the most that the archive holds.
	fileLimit = 8 << 20
)

// Off reports whether history is turned off.
func Off() bool { return unix.Access(OffSwitch, unix.F_OK) == nil }

func (d Dir) current() string { return filepath.Join(string(d), "history.jsonl") }
func (d Dir) older() string   { return filepath.Join(string(d), "history.1.jsonl") }
func (d Dir) archive() string { return filepath.Join(string(d), "history.2.jsonl") }

// appendLine waits for no lock and no disk, unless the file is full. The kernel keeps
// the lines of concurrent writers from mixing.
func (d Dir) appendLine(line []byte) error {
	fd, err := d.openCurrent()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}

	// Of the writers that find the file full, only the first moves it. All of them still
	// append to it, under its new name.
	var archiveErr error
	rotates := st.Size >= fileLimit && d.lockCurrent(fd, st.Ino)
	if rotates {
		// If this fails, as on a full disk, the newest lines still matter more than the older file.
		archiveErr = d.archiveOlder()
		if err := os.Rename(d.current(), d.older()); err != nil {
			return err
		}
	}

	// A line that a crash or a full disk has torn must not take this one with it.
	if endsMidLine(fd, st.Size) {
		line = append([]byte{'\n'}, line...)
	}
	if _, err := unix.Write(fd, append(line, '\n')); err != nil {
		return &fs.PathError{Op: "write", Path: d.current(), Err: err}
	}
	return archiveErr
}

// openCurrent opens the current file for appending. It makes the file and its directory if need be.
func (d Dir) openCurrent() (fd int, err error) {
	const flags = unix.O_RDWR | unix.O_APPEND | unix.O_CREAT | unix.O_NONBLOCK | unix.O_CLOEXEC
	fd, err = unix.Open(d.current(), flags, 0o600)
	if errors.Is(err, unix.ENOENT) {
		_ = os.MkdirAll(string(d), 0o700) // if this fails, so does the next line
		fd, err = unix.Open(d.current(), flags, 0o600)
	}
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: d.current(), Err: err}
	}
	return fd, nil
}

func endsMidLine(fd int, size int64) bool {
	var last [1]byte
	n, _ := unix.Pread(fd, last[:], max(size-1, 0))
	return n == 1 && last[0] != '\n'
}

// lockCurrent locks an open file without waiting, and reports whether it has got the lock
// and the file is still the current one.
func (d Dir) lockCurrent(fd int, inode uint64) bool {
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return false
	}
	var now unix.Stat_t
	err := unix.Stat(d.current(), &now)
	return err == nil && now.Ino == inode
}
