package history

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/linux/files"
)

// archiveWriter may be used only by the process that holds the lock on the current file.
var archiveWriter = files.Locked{Suffix: ".tmp"}

// archiveOlder adds the older file's lines to the archive, and drops what does not fit.
func (d Dir) archiveOlder() error {
	older, err := openLog(d.older())
	if older == nil {
		return err
	}
	defer older.close()
	archive, err := openLog(d.archive())
	if err != nil {
		return err
	}
	defer archive.close()
	archivedLines, olderLines, err := linesBefore(archive, older)
	if err != nil {
		return err
	}
	lines := slices.DeleteFunc(slices.Concat(archivedLines, olderLines), isTorn)
	kept := fairShare(lines, fileLimit)
	if err := archiveWriter.Write(d.archive(), bytes.Join(kept, nil)); err != nil {
		return fmt.Errorf("archive %s: %w", d.older(), err)
	}
	return nil
}

func isTorn(line []byte) bool { return !bytes.HasSuffix(line, []byte("}\n")) }

// linesBefore returns the lines of the two files before the current one. Either may be nil.
//
// A rotation writes the archive before it replaces the older file. In between, or if it was
// killed there, some lines are in both. They count as the older file's.
func linesBefore(archive, older *logFile) (archivedLines, olderLines [][]byte, err error) {
	archivedLines, archiveErr := archive.lines()
	olderLines, olderErr := older.lines()
	// Each line has the time in microseconds, so no two events have the same.
	inOlder := make(map[string]bool, len(olderLines))
	for _, line := range olderLines {
		inOlder[string(line)] = true
	}
	archivedLines = slices.DeleteFunc(archivedLines, func(line []byte) bool { return inOlder[string(line)] })
	return archivedLines, olderLines, errors.Join(archiveErr, olderErr)
}

// fairShare returns the lines that are to stay within limit bytes, in their order.
//
// In each round, every source may keep another portion of its lines, from its newest
// backwards, until the room is used up. So a source loses only its oldest lines, and an
// attachment never keeps its ADD without its DEL.
func fairShare(lines [][]byte, limit int) (kept [][]byte) {
	// A portion is some forty ordinary lines. Within a round the newer line wins, so that
	// countless sources with a few lines each give way to one another by age.
	const portion = 16 << 10
	type candidate struct{ index, round int }

	sources := sourcesOf(lines)
	used := map[source]int{}
	candidates := make([]candidate, 0, len(lines))
	for i, line := range slices.Backward(lines) {
		used[sources[i]] += len(line)
		candidates = append(candidates, candidate{index: i, round: used[sources[i]] / portion})
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.round, b.round), cmp.Compare(b.index, a.index))
	})

	stays := make([]bool, len(lines))
	room := limit
	for _, c := range candidates {
		room -= len(lines[c.index])
		if room < 0 {
			break
		}
		stays[c.index] = true
	}
	for i, line := range lines {
		if stays[i] {
			kept = append(kept, line)
		}
	}
	return kept
}
