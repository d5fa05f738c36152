package nft

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// bufferSize fits the largest transaction and its acknowledgements. With the
// default, a large batch fails or reports ENOBUFS although it was committed.
const bufferSize = 16 << 20

// BufferCap is what limits this process's netlink buffers. Root on the machine may
// choose any size. Root in an unprivileged container gets at most twice
// net.core.wmem_max and net.core.rmem_max, which only the machine can raise.
type BufferCap struct {
	// Applies is false for root on the machine.
	Applies bool
	// Raise has a "name=value" for each of those sysctls that is below what we ask for.
	Raise []string
}

// ReadBufferCap tries a socket, since older kernels hide the sysctls from a container.
func ReadBufferCap() (BufferCap, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return BufferCap{}, fmt.Errorf("open a netlink socket: %w", err)
	}
	defer unix.Close(fd)
	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bufferSize)
	if !errors.Is(err, unix.EPERM) {
		return BufferCap{}, err
	}
	limit := BufferCap{Applies: true}
	for _, buffer := range []struct {
		option int
		sysctl string
	}{{unix.SO_SNDBUF, "net.core.wmem_max"}, {unix.SO_RCVBUF, "net.core.rmem_max"}} {
		setErr := unix.SetsockoptInt(fd, unix.SOL_SOCKET, buffer.option, bufferSize)
		doubled, getErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, buffer.option)
		if err := errors.Join(setErr, getErr); err != nil {
			return BufferCap{}, fmt.Errorf("size a netlink buffer: %w", err)
		}
		if doubled/2 < bufferSize {
			limit.Raise = append(limit.Raise, fmt.Sprintf("%s=%d", buffer.sysctl, bufferSize))
		}
	}
	return limit, nil
}

// explainOverflow adds the cause and the fix to a transaction's error, if the transaction
// (EMSGSIZE) or the kernel's replies to it (ENOBUFS) did not fit under the BufferCap.
func explainOverflow(err error) error {
	overflowed := errors.Is(err, unix.EMSGSIZE) || errors.Is(err, unix.ENOBUFS)
	if !overflowed {
		return err
	}
	limit, _ := ReadBufferCap() // If that fails, err goes unexplained.
	if len(limit.Raise) == 0 {
		return err
	}
	return fmt.Errorf("%w: the netlink buffers of an unprivileged container are too small for it; "+
		"on the machine that runs this container, run `sysctl -w %s`", err, strings.Join(limit.Raise, " "))
}
