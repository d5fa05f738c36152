package files

import (
	"time"

	"golang.org/x/sys/unix"
)

// Listing tells with one system call whether a directory has gained, lost or replaced a file. Take it
// before reading the directory. Its zero value never holds.
type Listing struct {
	dir     string
	inode   uint64
	changed unix.Timespec
	taken   time.Time
}

// Listed returns the Listing of a directory, which need not exist.
func Listed(dir string) Listing {
	now := time.Now()
	var stat unix.Stat_t
	_ = unix.Stat(dir, &stat) // A missing one has the inode 0.
	return Listing{dir: dir, inode: stat.Ino, changed: stat.Ctim, taken: now}
}

// Holds reports whether the directory is unchanged, and the listing younger than maxAge.
func (l Listing) Holds(maxAge time.Duration) bool {
	// A file's time moves in ticks of the kernel's clock, so a second change within one would not show.
	const tick = 20 * time.Millisecond
	if l.taken.Sub(time.Unix(l.changed.Unix())).Abs() < tick {
		return false
	}
	now := Listed(l.dir)
	return now.taken.Sub(l.taken) < maxAge && now.inode == l.inode && now.changed == l.changed
}
