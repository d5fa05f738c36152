package sandbox

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"

	"github.com/containernetworking/plugins/pkg/ns"
	"golang.org/x/sys/unix"
)

// uniqueFloor is the least NSID that we assign. The kernel counts up from 0 and
// reuses a dead namespace's number at once; a random large one is not reused,
// so it identifies a namespace for good.
const uniqueFloor model.NSID = 1 << 30

// ErrHostNetns reports a path that leads to the caller's own namespace.
var ErrHostNetns = errors.New("is the host's own network namespace")

// Netns is a container's open network namespace.
type Netns struct {
	model.Sandbox
	handle ns.NetNS
}

// Open opens and identifies the network namespace at path.
func Open(path string) (*Netns, error) {
	handle, err := ns.GetNS(path)
	if err != nil {
		return nil, fmt.Errorf("is not a network namespace: %w", err)
	}
	n := &Netns{model.Sandbox{Path: path}, handle}
	if err := n.identify(); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func (n *Netns) identify() (err error) {
	fd := int(n.handle.Fd())
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return errors.New("is not a network namespace")
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	if st.Ino == rtnl.HostInode() {
		return ErrHostNetns
	}
	if n.NSID, err = EnsureNSID(fd); err != nil || n.NSID >= uniqueFloor {
		return err
	}
	n.Cookie = st.Ino // reused in time, but all that kernels before 5.14 offer
	return n.do(func() error {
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

// EnsureNSID returns the ID of the namespace open at fd, assigning one if need be.
func EnsureNSID(fd int) (model.NSID, error) {
	for range 8 {
		id, err := rtnl.NSIDOf(fd)
		if err != nil || id != model.NoNSID {
			return id, err
		}
		// EEXIST: the number is taken, or someone else has just assigned one.
		id = uniqueFloor + rand.N(uniqueFloor-1) //nolint:gosec // it must be unique, not secret
		if err := rtnl.SetNSID(fd, id); err != nil && !errors.Is(err, unix.EEXIST) {
			return model.NoNSID, fmt.Errorf("assign a namespace ID: %w", err)
		}
	}
	return model.NoNSID, errors.New("the kernel keeps refusing a namespace ID")
}

// Close lets go of the namespace. It accepts nil.
func (n *Netns) Close() {
	if n != nil {
		_ = n.handle.Close()
	}
}

// hostNetns is the way back from a container's namespace.
var hostNetns = sync.OnceValues(ns.GetCurrentNS)

// do runs f inside the namespace, on the calling thread: handing it to another
// costs more than most f. Requests by NSID must not be made
// from there.
func (n *Netns) do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	host, err := hostNetns()
	if err != nil {
		return err
	}
	if err := n.handle.Set(); err != nil {
		return err
	}
	defer func() {
		if err := host.Set(); err != nil {
			// Not a panic, which could be recovered: whatever this thread did next
			// would hit the container. The next call undoes the rest.
			_ = unix.Kill(unix.Getpid(), unix.SIGKILL)
		}
	}()
	return f()
}
