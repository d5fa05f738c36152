package files

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// openRaw is os.OpenFile without the runtime's poller. Offering a file to the poller doubles the
// number of system calls and, for a file in /proc, wakes another thread. A call touches some
// sixty files, and with os.OpenFile an ADD with the builtin driver takes 2% longer.
func openRaw(path string, flags int) (*os.File, error) {
	for {
		fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o600)
		if err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		if !errors.Is(err, unix.EINTR) {
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// ReadRaw is a quicker os.ReadFile.
func ReadRaw(path string) ([]byte, error) {
	file, err := openRaw(path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// WriteRaw opens a file with flags such as unix.O_CREAT, and writes data at its start. A
// new file is private.
func WriteRaw(path string, flags int, data []byte) error {
	file, err := openRaw(path, unix.O_WRONLY|flags)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return cmp.Or(err, file.Close())
}

// Names lists a directory, in no order.
func Names(dir string) ([]string, error) {
	file, err := openRaw(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return file.Readdirnames(-1)
}
