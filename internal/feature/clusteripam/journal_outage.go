package clusteripam

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func (j Journal) outagePath() string { return filepath.Join(string(j), "outage") }

// uptime reads a clock that nobody can set. It means nothing in another boot.
func uptime() (bootID string, elapsed time.Duration) {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, no note counts
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every supported kernel has it
	return strings.TrimSpace(string(id)), time.Duration(now.Nano())
}

// OutageWithin reports whether NoteOutage was called within the last span.
func (j Journal) OutageWithin(span time.Duration) bool {
	note, err := os.ReadFile(j.outagePath())
	if err != nil {
		return false
	}
	if string(note) == "\n" { // in version 1, only the file's own time tells
		info, err := os.Stat(j.outagePath())
		return err == nil && time.Since(info.ModTime()).Abs() < span
	}
	bootID, now := uptime()
	var then time.Duration
	_, err = fmt.Sscanf(string(note), bootID+" %d\n", &then)
	return err == nil && bootID != "" && then <= now && now-then < span
}

// NoteOutage records that the servers did not answer. It is only ever a hint.
func (j Journal) NoteOutage() {
	bootID, now := uptime()
	_ = os.WriteFile(j.outagePath(), fmt.Appendf(nil, "%s %d\n", bootID, now), 0o600)
}

// EndOutage records that the servers answered.
func (j Journal) EndOutage() { _ = os.Remove(j.outagePath()) }
