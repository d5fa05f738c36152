package files

import (
	"errors"
	"io"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"
)

// ReadRaw is os.ReadFile with nothing but the system calls that it takes.
//
// Package os offers every file to the runtime's poller, which doubles their number and, for a
// file in /proc, wakes another thread. A call touches some sixty files. With package os in place
// of ReadRaw, WriteRaw and Names, an ADD with the builtin driver takes 2 to 3% longer.
func ReadRaw(path string) (data []byte, err error) {
	err = withFile(path, unix.O_RDONLY, "read", func(fd int) error {
		data = make([]byte, 0, 512)
		for {
			if len(data) == cap(data) {
				var st unix.Stat_t
				_ = unix.Fstat(fd, &st) // the size is only a hint
				rest := int(st.Size) - len(data)
				data = slices.Grow(data, max(rest+1, len(data)))
			}
			size, err := retry(func() (int, error) { return unix.Read(fd, data[len(data):cap(data)]) })
			if size <= 0 {
				return err
			}
			data = data[:len(data)+size]
		}
	})
	return data, err
}

// WriteRaw opens a file with flags such as unix.O_CREAT, and writes data at its start. A
// new file is private.
func WriteRaw(path string, flags int, data []byte) error {
	return withFile(path, unix.O_WRONLY|flags, "write", func(fd int) error {
		for len(data) > 0 {
			size, err := retry(func() (int, error) { return unix.Write(fd, data) })
			if err != nil {
				return err
			} else if size == 0 {
				return io.ErrShortWrite
			}
			data = data[size:]
		}
		return nil
	})
}

// Names lists a directory, in no order.
func Names(dir string) (names []string, err error) {
	err = withFile(dir, unix.O_RDONLY|unix.O_DIRECTORY, "list", func(fd int) error {
		var buffer [8 << 10]byte
		for {
			size, err := retry(func() (int, error) { return unix.Getdents(fd, buffer[:]) })
			if size <= 0 {
				return err
			}
			_, _, names = unix.ParseDirent(buffer[:size], -1, names)
		}
	})
	return names, err
}

// withFile opens a file for f, and closes it. Its errors look like those of package os.
func withFile(path string, flags int, operation string, f func(fd int) error) error {
	fd, err := retry(func() (int, error) { return unix.Open(path, flags|unix.O_CLOEXEC, 0o600) })
	if err != nil {
		return &fs.PathError{Op: "open", Path: path, Err: err}
	}
	err = f(fd)
	if closeErr := unix.Close(fd); err == nil {
		err = closeErr
	}
	if err != nil {
		return &fs.PathError{Op: operation, Path: path, Err: err}
	}
	return nil
}

// retry repeats a system call that a signal has interrupted.
func retry(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
