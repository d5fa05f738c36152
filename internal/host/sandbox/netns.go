package sandbox

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// uniqueFloor is the least NSID that we assign. The kernel counts up from 0 and
// reuses a dead namespace's number at once; a random large one is not reused,
// so it identifies a namespace for good.
const uniqueFloor model.NSID = 1 << 30

// What a path may lead to instead of a container's namespace.
var (
	ErrHostNetns = errors.New("is the host's own network namespace")
	ErrNotNetns  = errors.New("is not a network namespace")
)

// Netns is a container's open network namespace.
type Netns struct {
	model.Sandbox
	file  *os.File
	inode uint64
	// socket is nil until inside has opened it.
	socket *rtnl.Socket
}

// Open opens the network namespace at path. It changes nothing, so NSID is
// model.NoNSID if the host has none for it.
func Open(path string) (*Netns, error) {
	return open(path, func(n *Netns) (err error) {
		if n.NSID, err = rtnl.Host.NSIDOf(n.fd()); err != nil {
			return err
		}
		return n.readCookie()
	})
}

func open(path string, then func(*Netns) error) (*Netns, error) {
	n := &Netns{Sandbox: model.Sandbox{Path: path, NSID: model.NoNSID}}
	err := n.open()
	if err == nil {
		err = then(n)
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// open opens n.Path if it is a network namespace. It learns that from the kernel's cache alone. Really opening
// it, or a plain stat, could wait forever if it is a file on a dead mount.
func (n *Netns) open() error {
	host, err := hostNetns()
	if err != nil {
		return fmt.Errorf("cannot be opened without /proc: %w", err)
	}
	fd, err := unix.Open(n.Path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("is not a network namespace: %w", &os.PathError{Op: "open", Path: n.Path, Err: err})
	}
	defer unix.Close(fd)
	var st unix.Statx_t
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &st)
	switch {
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.ENOSYS), errors.Is(err, unix.EPERM):
		return fmt.Errorf("cannot be examined: %w", err)
	case err != nil, unix.Mkdev(st.Dev_major, st.Dev_minor) != host.device:
		return ErrNotNetns // other errors come from other file systems
	case st.Ino == host.inode:
		return ErrHostNetns
	}
	n.inode = st.Ino
	if n.file, err = os.Open(fmt.Sprint("/proc/thread-self/fd/", fd)); err != nil {
		return err
	}
	if kind, err := unix.IoctlRetInt(n.fd(), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return ErrNotNetns
	}
	return nil
}

// readCookie sets Cookie, unless the NSID identifies the namespace by itself.
func (n *Netns) readCookie() error {
	n.Cookie = 0
	if n.NSID >= uniqueFloor {
		return nil
	}
	n.Cookie = n.inode // kernels before 5.14 offer nothing better, though an inode is reused in time
	return n.Do(func() error {
		socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		if cookie, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE); err == nil {
			n.Cookie = cookie
		}
		return unix.Close(socket)
	})
}

// Identify gives the namespace an NSID if it has none. Only then is its Sandbox fit
// to be recorded.
func (n *Netns) Identify() (err error) {
	if n.NSID == model.NoNSID {
		if n.NSID, err = assignNSID(n.fd()); err != nil {
			return err
		}
	}
	return n.readCookie()
}

// assignNSID returns the ID of the namespace open at fd. It asks only if the namespace
// turns out to have one, since either request searches all of the host's.
func assignNSID(fd int) (model.NSID, error) {
	for range 8 {
		id := uniqueFloor + rand.N(uniqueFloor-1) //nolint:gosec // it must be unique, not secret
		err := rtnl.SetNSID(fd, id)
		if err == nil {
			return id, nil
		}
		if !errors.Is(err, unix.EEXIST) {
			return model.NoNSID, fmt.Errorf("assign a namespace ID: %w", err)
		}
		// The number is taken, or the namespace has one.
		if id, err := rtnl.Host.NSIDOf(fd); err != nil || id != model.NoNSID {
			return id, err
		}
	}
	return model.NoNSID, errors.New("the kernel keeps refusing a namespace ID")
}

// Clone opens the namespace again, with a Path that leads through its own descriptor.
// Other processes can use that until Close, whatever becomes of the first path.
func (n *Netns) Clone() (*Netns, error) {
	clone, err := Open(fmt.Sprint("/proc/thread-self/fd/", n.fd()))
	if err == nil {
		clone.Path = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), clone.fd())
	}
	return clone, err
}

// Inode tells the namespace from all others that exist at the same time.
func (n *Netns) Inode() uint64 { return n.inode }

func (n *Netns) fd() int { return int(n.file.Fd()) }

// Close lets go of the namespace. It accepts nil.
func (n *Netns) Close() {
	if n != nil {
		_ = n.file.Close()
		if n.socket != nil {
			n.socket.Close()
			n.socket = nil
		}
	}
}

// nsFile is an open namespace file. All of them are on one device.
type nsFile struct {
	fd            int
	device, inode uint64
}

// hostNetns is the way back from a container's namespace.
var hostNetns = sync.OnceValues(func() (nsFile, error) {
	fd, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nsFile{}, err
	}
	var st unix.Stat_t
	err = unix.Fstat(fd, &st)
	return nsFile{fd, st.Dev, st.Ino}, err
})

// Do runs f inside the namespace, on the calling thread, since handing it to another costs more
// than most f. A socket that f opens stays there. Requests by NSID must not be made from there.
func (n *Netns) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	host, err := hostNetns()
	if err != nil {
		return err
	}
	if err := unix.Setns(n.fd(), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("cannot be entered: %w", err)
	}
	defer func() {
		if err := unix.Setns(host.fd, unix.CLONE_NEWNET); err != nil {
			// Not a panic, which could be recovered: whatever this thread did next
			// would hit the container. The next call undoes the rest.
			_ = unix.Kill(unix.Getpid(), unix.SIGKILL)
		}
	}()
	return f()
}
