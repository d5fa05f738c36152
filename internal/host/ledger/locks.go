package ledger

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// ReattachLock returns the path of the lock over the Reattaching folder. It is taken before all others.
func (s Store) ReattachLock() string { return filepath.Join(s.Dir, "reattach.lock") }

// AttachmentLock returns the path of one attachment's lock.
func (s Store) AttachmentLock(key model.Key) string { return filepath.Join(s.LockDir(), string(key)) }

// NetworkLock returns the path of the lock over a network's host-side links.
func (s Store) NetworkLock(name string) string { return filepath.Join(s.LockDir(), name) }

// HostLock returns the path of the host-wide lock.
func (s Store) HostLock() string { return filepath.Join(s.Dir, "host.lock") }

// CheckLock returns the path of the lock that a CHECK holds while it repairs the host.
func (s Store) CheckLock() string { return filepath.Join(s.Dir, "check.lock") }

// FirewalldLock returns the path of the lock over changes to firewalld.
func (s Store) FirewalldLock() string { return filepath.Join(s.Dir, "firewalld.lock") }

// LockDir returns the directory of the attachments' and networks' locks.
func (s Store) LockDir() string { return s.dir(locks) }

// Held reports whether someone holds the lock at path. It creates no file.
func Held(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return tryLock(file, unix.LOCK_SH) != nil
}

// tryLock takes a shared or an exclusive lock on an open file, without waiting. Closing the file
// releases it.
func tryLock(file *os.File, how int) error { return unix.Flock(int(file.Fd()), how|unix.LOCK_NB) }
