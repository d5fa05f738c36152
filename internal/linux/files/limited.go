package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"
)

// ReadRegular is Read for a caller that must not hang. It refuses a pipe or a device, and
// returns more than limit bytes, but not the rest, of a file that is longer.
func ReadRegular(path string, limit int) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = &fs.PathError{Op: "read", Path: path, Err: errors.New("not a regular file")}
	}
	if err != nil {
		return nil, err
	}
	// One byte more than it has shows the end of a file that does not grow meanwhile.
	data := make([]byte, min(int(info.Size()), limit)+1)
	size, err := io.ReadFull(file, data)
	if err == nil {
		return data, nil
	} else if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return DecodeText(data[:size]), nil
	}
	return nil, err
}
