package fdstore

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/coreos/go-systemd/v22/activation"
	"golang.org/x/sys/unix"
)

// Store is the service's store of descriptors. Names have no colon. It is not safe for concurrent use.
type Store struct {
	// inherited has what the last process has left, and nobody has taken yet.
	inherited map[string]*os.File
}

// Open must be called once, before the process runs another program, which would inherit the sockets.
func Open() *Store {
	s := &Store{inherited: map[string]*os.File{}}
	for _, file := range activation.Files(true) {
		s.inherited[file.Name()] = file
	}
	return s
}

// Take returns the socket that the last process has stored under a name, or nil. The store keeps its own copy.
func (s *Store) Take(name string) *os.File {
	file := s.inherited[name]
	delete(s.inherited, name)
	return file
}

// Put stores a copy of a socket.
func (*Store) Put(name string, socket syscall.RawConn) (err error) {
	controlErr := socket.Control(func(fd uintptr) {
		err = notify("FDSTORE=1\nFDNAME="+name, unix.UnixRights(int(fd)))
	})
	return errors.Join(controlErr, err)
}

// Remove closes the store's copy of a socket.
func (*Store) Remove(name string) error { return notify("FDSTOREREMOVE=1\nFDNAME="+name, nil) }

// RemoveUntaken closes the inherited sockets that nobody has taken.
func (s *Store) RemoveUntaken() (err error) {
	for name := range s.inherited {
		err = errors.Join(err, s.Take(name).Close(), s.Remove(name))
	}
	return err
}

// notify is sd_notify with descriptors, which go-systemd lacks.
func notify(state string, rights []byte) error {
	path := os.Getenv("NOTIFY_SOCKET")
	if path == "" {
		return nil
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.Sendmsg(fd, []byte(state), rights, &unix.SockaddrUnix{Name: path}, 0); err != nil {
		return fmt.Errorf("notify systemd: %w", err)
	}
	return nil
}
