package history

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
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
// appends from mixing.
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
	var archiveErr error
	if st.Size >= fileLimit {
		first := d.lockCurrent(fd, st.Ino)
		if first {
			// If this fails, as on a full disk, the newest lines still matter more than the older file.
			archiveErr = d.archiveOlder()
			if err := os.Rename(d.current(), d.older()); err != nil {
				return err
			}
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
	return archiveErr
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

// Read passes every entry to visit, oldest first. archived says that the entry comes from
// the archive, which has gaps. It returns the number of lines that are torn, or of a later format.
func (d Dir) Read(visit func(e Entry, archived bool)) (skipped int, err error) {
	// In this order a rotation in between yields lines twice, and loses none.
	current, currentErr := openLog(d.current())
	older, olderErr := openLog(d.older())
	archive, archiveErr := openLog(d.archive())
	defer current.close()
	defer older.close()
	defer archive.close()
	rotated := current != nil && older != nil && os.SameFile(older.info, current.info)

	archivedLines, olderLines, linesErr := linesBefore(archive, older)
	err = errors.Join(currentErr, olderErr, archiveErr, linesErr)
	for _, line := range archivedLines {
		skipped += decode(line, func(e Entry) { visit(e, true) })
	}
	visitRecent := func(e Entry) { visit(e, false) }
	if !rotated {
		for _, line := range olderLines {
			skipped += decode(line, visitRecent)
		}
	}
	if current != nil {
		err = errors.Join(err, current.read(visitRecent))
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
		l.skipped += decode(line, visit)
	}
}

// lines returns all that have an end. A file that is nil has none.
func (l *logFile) lines() (lines [][]byte, err error) {
	if l == nil {
		return nil, nil
	}
	text := make([]byte, l.info.Size())
	size, err := l.file.ReadAt(text, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for line := range bytes.Lines(text[:size]) {
		if bytes.HasSuffix(line, []byte("\n")) {
			lines = append(lines, line)
		}
	}
	return lines, nil
}

// decode passes a line's entry to visit. It returns 1 if it has had to skip the line.
func decode(line []byte, visit func(Entry)) (skipped int) {
	const blank = "\n"
	if string(line) == blank {
		return 0
	}
	var e Entry
	err := json.Unmarshal(line, &e)
	if err != nil || e.Version != version {
		return 1
	}
	visit(e)
	return 0
}
