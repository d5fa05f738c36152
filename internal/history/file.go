package history

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Dir holds the log: a current file, and the one before it.
type Dir string

const (
	// DefaultDir is on disk, unlike the ledger.
	DefaultDir Dir = "/var/lib/nomad-bridge-cni"
	// OffSwitch is a file whose presence keeps every process from writing history.
	OffSwitch = "/etc/nomad-bridge-cni/history.off"
	// fileLimit is the size at which the current file takes the older one's place.
	fileLimit = 8 << 20
)

// Off reports whether history is turned off.
func Off() bool { return unix.Access(OffSwitch, unix.F_OK) == nil }

func (d Dir) current() string { return filepath.Join(string(d), "history.jsonl") }
func (d Dir) older() string   { return filepath.Join(string(d), "history.1.jsonl") }

// appendLine waits for no lock and no disk. The kernel keeps appends from mixing.
func (d Dir) appendLine(line []byte) error {
	const flags = unix.O_RDWR | unix.O_APPEND | unix.O_CREAT | unix.O_NONBLOCK | unix.O_CLOEXEC
	fd, err := unix.Open(d.current(), flags, 0o600)
	if errors.Is(err, unix.ENOENT) && os.MkdirAll(string(d), 0o700) == nil {
		fd, err = unix.Open(d.current(), flags, 0o600)
	}
	if err != nil {
		return &fs.PathError{Op: "open", Path: d.current(), Err: err}
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	// Of the writers that find the file full, only the first may move it. Their lines end it.
	var now unix.Stat_t
	if st.Size >= fileLimit && unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) == nil && unix.Stat(d.current(), &now) == nil && now.Ino == st.Ino {
		if err := os.Rename(d.current(), d.older()); err != nil {
			return err
		}
	}
	// A line that a crash or a full disk has torn must not take this one with it.
	var last [1]byte
	if n, _ := unix.Pread(fd, last[:], max(st.Size-1, 0)); n == 1 && last[0] != '\n' {
		line = append([]byte{'\n'}, line...)
	}
	if _, err := unix.Write(fd, append(line, '\n')); err != nil {
		return &fs.PathError{Op: "write", Path: d.current(), Err: err}
	}
	return nil
}

// Read passes every entry to visit, oldest first. It returns the number of lines that
// are torn, or of a later format.
func (d Dir) Read(visit func(Entry)) (skipped int, err error) {
	// In this order a rotation in between yields one file twice, and loses neither.
	current, err := openLog(d.current())
	older, olderErr := openLog(d.older())
	defer current.close()
	defer older.close()
	err = errors.Join(err, olderErr)
	if older != nil && (current == nil || !os.SameFile(older.info, current.info)) {
		err = errors.Join(err, older.read(visit))
		skipped += older.skipped
	}
	if current != nil {
		err = errors.Join(err, current.read(visit))
		skipped += current.skipped
	}
	return skipped, err
}

// Follower reads the entries that are written after it was made.
type Follower struct {
	dir  Dir
	open *logFile
}

// Follow starts at the end of the log.
func (d Dir) Follow() *Follower {
	open, _ := openLog(d.current()) // Read reports it
	if open != nil {
		open.offset = open.info.Size()
	}
	return &Follower{d, open}
}

// Read passes to visit what has been written since the last time.
func (f *Follower) Read(visit func(Entry)) error {
	next, err := openLog(f.dir.current())
	if f.open != nil {
		err = errors.Join(err, f.open.read(visit))
		if next != nil && os.SameFile(f.open.info, next.info) && next.info.Size() >= f.open.info.Size() {
			f.open.info = next.info
			next.close()
			return err
		}
	}
	f.open.close()
	if f.open = next; next != nil {
		err = errors.Join(err, next.read(visit))
	}
	return err
}

// logFile is one file of the log, and how far it has been read.
type logFile struct {
	file    *os.File
	info    fs.FileInfo
	offset  int64
	skipped int
}

// openLog returns nil if there is no such file.
func openLog(path string) (*logFile, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file; remove it", path)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &logFile{file: file, info: info}, nil
}

func (l *logFile) close() {
	if l != nil {
		_ = l.file.Close()
	}
}

// read leaves a last line that has no end yet for the next time.
func (l *logFile) read(visit func(Entry)) error {
	if _, err := l.file.Seek(l.offset, io.SeekStart); err != nil {
		return err
	}
	for lines := bufio.NewReader(l.file); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		l.offset += int64(len(line))
		var e Entry
		if json.Unmarshal(line, &e) == nil && e.Version == version {
			visit(e)
		} else if len(line) > 1 {
			l.skipped++
		}
	}
}
