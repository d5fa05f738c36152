package textfile

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the decoded content of a file.
func Read(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	return Decode(data), err
}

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
	// The buffer has one byte to spare. If that is filled too, the file is too long or has grown.
	data := make([]byte, min(int(info.Size()), limit)+1)
	size, err := io.ReadFull(file, data)
	if err == nil {
		return data, nil
	} else if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return Decode(data[:size]), nil
	}
	return nil, err
}

// Decode drops byte order marks from the start of data, and converts it to UTF-8
// if the mark is UTF-16's. Anything else stays as it is, valid or not.
func Decode(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // damaged UTF-16 becomes U+FFFD
	return bytes.TrimLeft(text, "\ufeff")
}
