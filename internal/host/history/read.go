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

	"golang.org/x/sys/unix"
)

// Read passes every entry to visit, oldest first. archived says that the entry comes from
// the archive, which has gaps. It returns the number of lines that are torn, or of a later format.
func (d Dir) Read(visit func(e Entry, archived bool)) (skipped int, err error) {
	// The files are opened newest first. A rotation in between then shows some lines twice, but hides none.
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
	open, _ := openLog(d.current()) // Follower.Read meets the error again, and reports it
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
		stillCurrent := next != nil && os.SameFile(f.open.info, next.info) && next.info.Size() >= f.open.info.Size()
		if stillCurrent {
			f.open.info = next.info
			next.close()
			return err
		}
	}
	f.open.close()
	f.open = next
	if next != nil {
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

// lines returns the file's complete lines. A file that is nil has none.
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
