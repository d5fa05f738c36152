package lock

import (
	"errors"
	"os"
	"strconv"
	"sync"
	"syscall"

	"github.com/alexflint/go-filemutex"
	"golang.org/x/sys/unix"
)

// opening lets one open run at a time, so that the only inheritable descriptor of a lock file
// is the one that this open has just made.
var opening sync.Mutex

// open returns an unlocked Lock whose descriptors close on exec.
//
// go-filemutex opens without O_CLOEXEC and keeps the descriptor private, so a
// child would keep the lock after we die. The descriptor is found by inode and
// flagged while forks are held off.
func open(path string) (*Lock, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	opening.Lock()
	defer opening.Unlock()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()

	// Opening by descriptor yields the same inode even if path was just removed.
	mutex, err := filemutex.New("/proc/self/fd/" + strconv.Itoa(int(file.Fd())))
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	l := &Lock{file: file, mutex: mutex}
	if err := closeTwinOnExec(int(file.Fd())); err != nil {
		l.Release()
		return nil, err
	}
	return l, nil
}

// refersTo reports whether a descriptor is open on the file.
func refersTo(fd int, file *unix.Stat_t) bool {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return err == nil && st.Dev == file.Dev && st.Ino == file.Ino
}

// closeTwinOnExec flags the other descriptor that refers to the same file as fd.
func closeTwinOnExec(fd int) error {
	var want unix.Stat_t
	if err := unix.Fstat(fd, &want); err != nil {
		return err
	}
	// It is the only one that is inheritable, and usually the next that was free.
	for twin := fd + 1; twin < fd+8; twin++ {
		flags, err := unix.FcntlInt(uintptr(twin), unix.F_GETFD, 0)
		inheritable := err == nil && flags == 0
		if inheritable && refersTo(twin, &want) {
			unix.CloseOnExec(twin)
			return nil
		}
	}
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		twin, err := strconv.Atoi(entry.Name())
		if err == nil && refersTo(twin, &want) {
			unix.CloseOnExec(twin)
		}
	}
	return nil
}
